"""`tfrobust faults`."""

from __future__ import annotations

import contextlib
import os
import sys
from typing import Annotated

import typer

from tfrobust.faults import printable


def faults(
    path: Annotated[
        str, typer.Argument(metavar="PATH", help="A fault log, a run folder or an audit's JSON.")
    ],
    html_file: Annotated[
        str | None, typer.Option("--html", metavar="FILE", help="Write one page with pictures.")
    ] = None,
    paths: Annotated[
        bool, typer.Option("--paths", help="Print only the files that are bad as a whole.")
    ] = False,
) -> None:
    """Summarise the faults of a run or an audit, by cause, folder and label."""
    from tfrobust.audit.fault_summary import FaultSummary
    from tfrobust.core.storage import output_file

    summary = FaultSummary(path)
    if html_file is not None:
        with output_file(html_file) as scratch:
            scratch.write_text(summary.page(), "utf-8")
    with contextlib.suppress(BrokenPipeError):
        if not paths:
            print(summary)
        for file in summary.bad_files if paths else ():
            # A program gets the name as it is. One with a line break would be read as two files.
            is_safe = not sys.stdout.isatty() and len(file.splitlines()) == 1
            sys.stdout.buffer.write(os.fsencode(file if is_safe else printable(file)) + b"\n")
