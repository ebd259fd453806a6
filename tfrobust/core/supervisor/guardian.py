"""A helper process that kills the workers when the supervisor ends, even by SIGKILL.

It runs as a script with the scratch folder as its argument. Each line of standard input lists the
current processes. The input closes when the supervisor ends.
"""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import signal
import sys
from collections.abc import Iterable

import psutil


def kill_all(processes: Iterable[psutil.Process], groups: Iterable[int]) -> set[psutil.Process]:
    """Kills `groups`, and `processes` with their descendants. Returns those processes."""
    stopped: set[psutil.Process] = set()
    found = set(processes)
    while found:
        stopped |= found
        for process in list(found):
            with contextlib.suppress(psutil.Error):
                process.suspend()  # A stopped process starts no other while we look.
                found.update(process.children(recursive=True))
        found -= stopped
    for group in groups:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(group, signal.SIGKILL)
    for process in stopped:
        with contextlib.suppress(psutil.Error):
            process.kill()
    return stopped


def _guard(scratch: str) -> None:
    known: dict[int, psutil.Process] = {}
    groups: list[int] = []
    for line in sys.stdin:
        with contextlib.suppress(ValueError):
            groups, pids = json.loads(line)
            known = {pid: known[pid] for pid in known.keys() & pids}
            for pid in set(pids) - known.keys():
                with contextlib.suppress(psutil.Error):
                    known[pid] = psutil.Process(pid)
    kill_all(known.values(), groups)
    shutil.rmtree(scratch, ignore_errors=True)


if __name__ == "__main__":
    _guard(sys.argv[1])
