"""Runs a function over many items in processes that may crash or hang.

The workers are fresh interpreters. Nothing is forked, which is unsafe once TensorFlow is loaded,
and the caller's script is not imported again, so it needs no `__main__` guard.
"""

from __future__ import annotations

import concurrent.futures
import contextlib
import dataclasses
import faulthandler
import math
import os
import pickle
import signal
import subprocess
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Generic, TypeVar

from tfrobust.faults import UsageError

Item = TypeVar("Item")
Result = TypeVar("Result")

_START = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import serve; serve()"
_ONE_THREAD = dict.fromkeys(("OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS", "MKL_NUM_THREADS"), "1")
_LARGEST_BATCH = 32
_ITEMS_FOR_A_WORKER = 8
_LONGEST_TIMEOUT = 1e6
_SIGKILL = 9  # Windows has no name for it.


@dataclasses.dataclass(frozen=True)
class Crash:
    """Stands for the result of an item that ended its worker, and again when tried alone.

    Attributes:
        reason: What happened.
        is_kill: Whether that was SIGKILL, which the system sends when memory runs out.
    """

    reason: str
    is_kill: bool = False


_KILLED = Crash("the system kills the process that decodes it, as for lack of memory", is_kill=True)


def map_isolated(
    function: Callable[[Item], Result],
    items: Sequence[Item],
    *,
    timeout: float,
    jobs: int | None = None,
) -> Iterator[tuple[int, Result | Crash]]:
    """Yields the position and the result of each item, in the order in which they finish.

    Args:
        function: A function at the top level of a module. What it raises is a bug, and propagates.
        items: Its arguments.
        timeout: The seconds that one item may take.
        jobs: The number of processes. By default, one for each core.
    """
    if jobs is not None and jobs < 1:
        raise UsageError(f"--jobs is {jobs}. Give 1 or more.")
    count = min(jobs or cores(), math.ceil(len(items) / _ITEMS_FOR_A_WORKER))
    size = min(_LARGEST_BATCH, 1 + len(items) // (4 * count or 1))
    workers = [_Worker(function, timeout) for _ in range(count)]
    idle = list(workers)

    def run(start: int) -> list[tuple[int, Result | Crash]]:
        worker = idle.pop()
        try:
            return list(enumerate(worker.run(list(items[start : start + size])), start))
        finally:
            idle.append(worker)

    threads, killed = concurrent.futures.ThreadPoolExecutor(count or 1), []
    try:
        batches = (threads.submit(run, start) for start in range(0, len(items), size))
        for batch in concurrent.futures.as_completed(batches):
            for position, result in batch.result():
                if isinstance(result, Crash) and result.is_kill:
                    killed.append(position)
                else:
                    yield position, result
        for position in killed:  # Each gets the memory that all workers had.
            for worker in workers:
                worker.stop()
            yield position, workers[0].run([items[position]])[0]
    finally:
        for worker in workers:
            worker.cancel()
        threads.shutdown(cancel_futures=True)
        for worker in workers:
            worker.stop()


def serve() -> None:
    """Answers batches on standard input until it closes. This is the whole of a worker."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    with contextlib.suppress(EOFError, BrokenPipeError):
        function, timeout = pickle.load(sys.stdin.buffer)
        answer: tuple[str | None, Any] = None, None
        batch: list[Any] = []
        while True:
            pickle.dump(answer, answers)
            answers.flush()
            batch = batch or pickle.load(sys.stdin.buffer)
            # This ends the process even inside native code, and even if the parent has died.
            faulthandler.dump_traceback_later(min(timeout, _LONGEST_TIMEOUT), exit=True)
            try:
                answer = None, function(batch.pop(0))
            except Exception:  # Raised again in the parent.
                answer = traceback.format_exc(), None
            faulthandler.cancel_dump_traceback_later()


class _Worker(Generic[Item, Result]):
    """One process, started again whenever it dies."""

    def __init__(self, function: Callable[[Item], Result], timeout: float) -> None:
        self._function = function
        self._timeout = timeout
        self._process: subprocess.Popen[bytes] | None = None
        self._cancelled = False

    def run(self, batch: list[Item]) -> list[Result | Crash]:
        """Returns a result for each item. One that meets a crash is tried once more, alone."""
        results: list[Result | Crash] = []
        while len(results) < len(batch):
            results += self._attempt(batch[len(results) :])
            if isinstance(results[-1], Crash):
                results[-1:] = self._attempt([batch[len(results) - 1]])
        return results

    def cancel(self) -> None:
        self._cancelled = True
        if (process := self._process) is not None:
            process.kill()

    def stop(self) -> int:
        """Ends the process, and returns its exit status."""
        process, self._process = self._process, None
        if process is None:
            return 0
        process.kill()
        with contextlib.suppress(OSError), process:
            pass
        return process.wait()

    def _attempt(self, batch: list[Item]) -> list[Result | Crash]:
        """Returns the results up to the first crash, with that crash."""
        if self._process is None:
            self._start()
        results: list[Result | Crash] = []
        began = time.monotonic()
        try:
            self._send(batch)
            for _ in batch:
                results.append(self._receive())
        except (EOFError, OSError, pickle.UnpicklingError):
            status = self.stop()
            how = (signal.strsignal(-status) or "a signal") if status < 0 else f"status {status}"
            late = f"decoding takes longer than {self._timeout:g} s (--decode-timeout)"
            is_late = time.monotonic() - began >= self._timeout
            crash = Crash(late if is_late else f"the decoder crashes ({how})")
            results.append(_KILLED if status == -_SIGKILL else crash)
        return results

    def _start(self, attempts: int = 3) -> None:
        for _ in range(attempts):
            if self._cancelled:
                break
            self._process = subprocess.Popen(
                [sys.executable, "-c", _START, *map(os.path.abspath, sys.path)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=None if os.environ.get("TFROBUST_VERBOSE") else subprocess.DEVNULL,
                env=os.environ | _ONE_THREAD,
            )
            try:
                self._send((self._function, self._timeout))
                self._receive()
                return
            except (EOFError, OSError, pickle.UnpicklingError):
                self.stop()
        raise RuntimeError(f"Cannot start a worker process with {sys.executable}.")

    def _send(self, message: object) -> None:
        assert self._process is not None and self._process.stdin is not None
        pickle.dump(message, self._process.stdin)
        self._process.stdin.flush()

    def _receive(self) -> Any:
        assert self._process is not None and self._process.stdout is not None
        failure, result = pickle.load(self._process.stdout)
        if failure is not None:
            raise RuntimeError(f"A worker process failed:\n{failure}")
        return result


def cores() -> int:
    """Returns how many cores this process may use."""
    if sys.platform == "linux":
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
