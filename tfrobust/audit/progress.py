"""The progress bar of work on many files."""

from __future__ import annotations

import contextlib
import sys
import time
from collections.abc import Iterator

from tfrobust.faults import say
from tfrobust.segmentation.data import ProgressCallback

_SECONDS_BETWEEN_LINES = 10


@contextlib.contextmanager
def progress_bar(description: str) -> Iterator[ProgressCallback]:
    """Shows a bar on a terminal's standard error. A log gets a line every ten seconds instead."""
    if not sys.stderr.isatty():
        last = time.monotonic()

        def log(done: int, total: int) -> None:
            nonlocal last
            if time.monotonic() - last >= _SECONDS_BETWEEN_LINES:
                last = time.monotonic()
                say(f"{description}: {done:,} of {total:,}")

        yield log
        return

    from rich import console, progress

    columns = (*progress.Progress.get_default_columns(), progress.MofNCompleteColumn())
    with progress.Progress(
        *columns, console=console.Console(stderr=True, soft_wrap=True), transient=True
    ) as bar:
        task = bar.add_task(description, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)
