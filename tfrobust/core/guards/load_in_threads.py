"""Loads ahead in daemon threads. A `ThreadPoolExecutor` would keep a stuck process from exiting."""

from __future__ import annotations

import collections
import queue
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from typing import Any


def read_ahead(
    load: Callable[[Any], Any], items: Iterable[Any], *, threads: int, depth: int
) -> Iterator[Any]:
    """Yields `load` of each item in order, and loads up to `depth` more meanwhile."""
    tasks: queue.SimpleQueue[tuple[Future[Any], Any] | None] = queue.SimpleQueue()
    pending: collections.deque[Future[Any]] = collections.deque()

    def work(future: Future[Any], item: Any) -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(load(item))
            except BaseException as error:
                future.set_exception(error)

    def serve() -> None:
        for task in iter(tasks.get, None):
            work(*task)

    for _ in range(threads):
        threading.Thread(target=serve, name="tfrobust-load", daemon=True).start()
    try:
        for item in items:
            pending.append(Future())
            tasks.put((pending[-1], item))
            if len(pending) > depth:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        for future in pending:
            future.cancel()
        for _ in range(threads):
            tasks.put(None)
