"""Runs a function over many items in processes that may crash or hang.

The workers are fresh interpreters. Nothing is forked, which is unsafe once TensorFlow is loaded,
and the caller's script is not imported again, so it needs no `__main__` guard.
"""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import math
import os
import pickle
import queue
import signal
import subprocess
import sys
import threading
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


@dataclasses.dataclass(frozen=True)
class Crash:
    """Stands for the result of an item that ended its worker, and again when tried alone."""

    reason: str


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
    pending = collections.deque(range(len(items)))
    results: queue.SimpleQueue[tuple[int, Any]] = queue.SimpleQueue()
    workers = [_Worker(function, timeout) for _ in range(count)]

    def drive(worker: _Worker[Item, Result]) -> None:
        try:
            while batch := _take(pending, min(_LARGEST_BATCH, 1 + len(pending) // (4 * count))):
                outcomes = worker.run([items[position] for position in batch])
                results.put((len(batch), list(zip(batch, outcomes, strict=True))))
        except BaseException as error:  # Handed to the caller's thread, which raises it.
            results.put((0, error))
        finally:
            worker.stop()

    threads = [threading.Thread(target=drive, args=(each,), daemon=True) for each in workers]
    for thread in threads:
        thread.start()
    try:
        remaining = len(items)
        while remaining:
            for worker in workers:
                worker.kill_if_overdue()
            with contextlib.suppress(queue.Empty):
                done, outcome = results.get(timeout=0.1)
                if not done:
                    raise outcome
                remaining -= done
                yield from outcome
    finally:
        pending.clear()
        for worker in workers:
            worker.cancel()
        for thread in threads:
            thread.join()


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
            _end_after(min(2 * timeout + 5, 2**30))  # Should the parent die while this one hangs.
            try:
                answer = None, function(batch.pop(0))
            except Exception:  # Raised again in the parent.
                answer = traceback.format_exc(), None
            _end_after(0)


class _Worker(Generic[Item, Result]):
    """One process, started again whenever it dies."""

    def __init__(self, function: Callable[[Item], Result], timeout: float) -> None:
        self._function = function
        self._timeout = timeout
        self._process: subprocess.Popen[bytes] | None = None
        self._deadline = math.inf
        self._timed_out = False
        self._cancelled = False

    def run(self, batch: list[Item]) -> list[Result | Crash]:
        """Returns a result for each item. One that meets a crash is tried once more, alone."""
        results: list[Result | Crash] = []
        while len(results) < len(batch):
            results += self._attempt(batch[len(results) :])
            if isinstance(results[-1], Crash):
                results[-1:] = self._attempt([batch[len(results) - 1]])
        return results

    def kill_if_overdue(self) -> None:
        if (process := self._process) is not None and time.monotonic() > self._deadline:
            self._timed_out = True
            process.kill()

    def cancel(self) -> None:
        self._cancelled = True
        if (process := self._process) is not None:
            process.kill()

    def stop(self) -> int:
        """Ends the process, and returns its exit status."""
        process, self._process, self._deadline = self._process, None, math.inf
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
        try:
            self._deadline = time.monotonic() + self._timeout
            self._send(batch)
            for _ in batch:
                results.append(self._receive())
                self._deadline = time.monotonic() + self._timeout
        except (EOFError, OSError, pickle.UnpicklingError):
            status = self.stop()
            how = (signal.strsignal(-status) or "a signal") if status < 0 else f"status {status}"
            late = f"decoding takes longer than {self._timeout:g} s (--decode-timeout)"
            results.append(Crash(late if self._timed_out else f"the decoder crashes ({how})"))
        self._deadline = math.inf
        return results

    def _start(self, attempts: int = 3) -> None:
        for _ in range(attempts):
            if self._cancelled:
                break
            self._timed_out = False
            self._process = subprocess.Popen(
                [sys.executable, "-c", _START, *map(os.path.abspath, sys.path)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=None if os.environ.get("TFROBUST_VERBOSE") else subprocess.DEVNULL,
                env=os.environ | _ONE_THREAD,
            )
            self._deadline = time.monotonic() + max(self._timeout, 120)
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


def _take(pending: collections.deque[int], count: int) -> list[int]:
    taken: list[int] = []
    with contextlib.suppress(IndexError):
        while len(taken) < count:
            taken.append(pending.popleft())
    return taken


def cores() -> int:
    """Returns how many cores this process may use."""
    if sys.platform == "linux":
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def _end_after(seconds: float) -> None:
    if sys.platform != "win32":
        signal.alarm(math.ceil(seconds))
