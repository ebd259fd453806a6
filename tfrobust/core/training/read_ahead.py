"""Reads an epoch's batches on a thread, so that the loop neither waits nor hangs in them."""

from __future__ import annotations

import dataclasses
import queue
import threading
import time
from collections.abc import Callable

from tfrobust.core.training.adapters.epoch_iterator import EpochIterator, Mark
from tfrobust.core.training.batches import Batch

_POLL_SECONDS = 0.1
_GRACE_SECONDS = 2.0  # How long a read may take to end, once nothing is wanted of it.


@dataclasses.dataclass
class Fetched:
    """The batches of one execution. There are fewer at the end of the epoch.

    Attributes:
        mark: Where the input stands after them.
        dropped: How many samples it left out on the way.
        error: What it raised after them.
    """

    batches: list[Batch]
    mark: Mark
    dropped: int = 0
    error: BaseException | None = None


class ReadAhead:
    """A block in which one epoch is read, `group` batches at a time.

    Args:
        batches: The input, whose epoch has begun.
        interrupted: Returns whether to give up waiting.
        group: The batches in an execution.
        depth: How many executions are read before they are asked for.
        send: Is given each batch on the thread, to copy it to its devices.
    """

    def __init__(
        self,
        batches: EpochIterator,
        interrupted: Callable[[], object],
        *,
        group: int = 1,
        depth: int = 1,
        send: Callable[[Batch], None] | None = None,
    ) -> None:
        self._batches, self._interrupted = batches, interrupted
        self._group, self._depth, self._send = group, depth, send
        self._wanted: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self._fetched: queue.SimpleQueue[Fetched] = queue.SimpleQueue()
        self._is_open = True
        self._is_stuck = False
        self._thread = threading.Thread(target=self._read, name="tfrobust-read-ahead", daemon=True)

    def __enter__(self) -> ReadAhead:
        for _ in range(self._depth):
            self._wanted.put(True)
        self._thread.start()
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        self._is_open = False
        self._wanted.put(False)
        while self._thread.is_alive() and not self._is_stuck:
            self._thread.join(_GRACE_SECONDS)
            self._is_stuck = bool(kind or self._interrupted())

    def next(self) -> Fetched | None:
        """Returns the next execution, or `None` if an interrupted run's input is stuck."""
        deadline = None
        while deadline is None or time.monotonic() < deadline:
            try:
                fetched = self._fetched.get(timeout=_POLL_SECONDS)
            except queue.Empty:
                if deadline is None and self._interrupted():
                    deadline = time.monotonic() + _GRACE_SECONDS
            else:
                self._wanted.put(True)
                return fetched
        self._is_stuck = True
        return None

    def _read(self) -> None:
        failure = None
        while self._wanted.get() and self._is_open:
            batches: list[Batch] = []
            try:
                while failure is None and len(batches) < self._group and self._is_open:
                    if (batch := self._batches.next()) is None:
                        break
                    if self._send is not None and batch.size:
                        self._send(batch)
                    batches.append(batch)
            except BaseException as error:  # The loop raises it, after the batches before it.
                failure = error
            mark, dropped = self._batches.mark(), self._batches.newly_dropped()
            self._fetched.put(Fetched(batches, mark, dropped, None if batches else failure))
