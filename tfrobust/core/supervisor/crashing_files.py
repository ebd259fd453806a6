"""Finds the files that crash or hang a process, over several restarts.

The files that were being read at a failure become suspects, and each is next read alone. One that
stops the process again is left out.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import json
import os
import time
from collections.abc import Iterable, Sequence
from pathlib import Path

from tfrobust.core.liveness.journal import Instructions, Read, cleared_paths
from tfrobust.core.storage import write_json
from tfrobust.core.storage.known_good import errors_of, touch
from tfrobust.core.storage.outage import may_pass
from tfrobust.core.supervisor.failure import Failure, Kind
from tfrobust.faults import UsageError, say

_NAME = "crashes.json"
_STORED_KEYS = ("stamps", "kills", "convicted_for")  # Version 1's names for the fields below.
_KILLS_TO_LEAVE_OUT = 3
_LONGEST_WAIT = 10.0
_SECONDS_TO_ANSWER = 5.0


@dataclasses.dataclass
class _Suspect:
    """The files of one sample that were being read at a failure.

    Attributes:
        stamps: The size and modification time of each file then.
        kills: How often SIGKILL has ended a process that was reading them alone.
        left_out_for: Why they are left out, once they are.
    """

    stamps: list[list[int] | None]
    kills: int = 0
    left_out_for: str | None = None


class Suspects:
    """The files to read alone and those to leave out, kept in `state_dir` if there is one."""

    def __init__(self, state_dir: Path | None) -> None:
        self._path = None if state_dir is None else state_dir / _NAME
        self._known = {} if self._path is None else _load(self._path)

    def instructions(self, hang_timeout: float) -> Instructions:
        """Forgets the files that have changed, and returns what a worker does with the rest."""
        self._forget([key for key, each in self._known.items() if each.stamps != _stamps(key)])
        known = self._known.items()
        return Instructions(
            read_alone=[path for paths, each in known if not each.left_out_for for path in paths],
            leave_out=[(paths, each.left_out_for) for paths, each in known if each.left_out_for],
            longest_wait=min(hang_timeout / 3, _LONGEST_WAIT),
        )

    def forget_cleared(self, folder: Path) -> None:
        """Forgets the suspects that a worker read to the end."""
        cleared, known = cleared_paths(folder), self._known.items()
        self._forget([key for key, each in known if not each.left_out_for and set(key) <= cleared])

    def add(self, reads: Iterable[Read]) -> bool:
        """Makes suspects of the files in `reads`. Returns whether any of them is new."""
        new = {tuple(read.paths) for read in reads} - self._known.keys()
        self._known.update({paths: _Suspect(_stamps(paths)) for paths in new})
        if new:
            self._save()
        return bool(new)

    def blame_lone_read(self, reads: Sequence[Read], failure: Failure) -> bool:
        """Blames a failure on the suspect that was being read alone. Returns whether it did.

        In a hang only the oldest read matters, since the others may be waiting for it. SIGKILL can
        come from anywhere, so it must strike the same file three times.
        """
        oldest = reads[0]
        sample = [read for read in reads if read.sample == oldest.sample]
        had_company = len(sample) < len(reads) and failure.kind is not Kind.HUNG
        if had_company or not oldest.runs_alone:
            return False
        paths = tuple(sample[-1].paths)
        if failure.kind is Kind.HUNG and _is_storage_away(paths):
            say(f"the storage that holds {paths[0]} does not answer, so that file is not to blame")
            return False
        suspect = self._known.setdefault(paths, _Suspect(_stamps(paths)))
        if failure.kind is Kind.KILLED and suspect.kills + 1 < _KILLS_TO_LEAVE_OUT:
            suspect.kills += 1
        else:
            suspect.left_out_for = f"it {failure.cause}"
            say(f"{' with '.join(paths)} stopped the process again when read alone: leaving it out")
        self._save()
        return True

    def _forget(self, keys: Sequence[tuple[str, ...]]) -> None:
        if keys:
            self._known = {paths: each for paths, each in self._known.items() if paths not in keys}
            self._save()

    def _save(self) -> None:
        if self._path is None:
            return
        cases = [
            dict(zip(_STORED_KEYS, dataclasses.astuple(each), strict=True), paths=paths)
            for paths, each in self._known.items()
        ]
        with contextlib.suppress(OSError):
            if cases:
                write_json(self._path, {"version": 1, "cases": cases})
            else:
                self._path.unlink(missing_ok=True)


def _is_storage_away(paths: Sequence[str]) -> bool:
    """Returns whether reading one byte hangs or meets an error of the disk, with no decoder."""
    calls = [functools.partial(touch, path) for path in paths]
    errors = errors_of(calls, time.monotonic() + _SECONDS_TO_ANSWER)
    return any(map(may_pass, errors))


def _load(path: Path) -> dict[tuple[str, ...], _Suspect]:
    """Reads the stored suspects. Files that were missing or ran out of memory are tried again."""
    try:
        stored = json.loads(path.read_bytes())
        if stored["version"] <= 1:
            cases = [case for case in stored["cases"] if all(case["stamps"])]
            known = {tuple(case["paths"]): _Suspect(*map(case.get, _STORED_KEYS)) for case in cases}
            for suspect in known.values():
                if "SIGKILL" in (suspect.left_out_for or ""):  # There may be more memory now.
                    suspect.left_out_for = None
            return known
    except (OSError, ValueError, TypeError, KeyError):
        return {}
    raise UsageError(f"{path} was written by a newer tfrobust. Upgrade to read it.")


def _stamps(paths: Sequence[str]) -> list[list[int] | None]:
    def stamp(path: str) -> list[int] | None:
        try:
            status = os.stat(path)
        except (OSError, ValueError):
            return None
        return [status.st_size, status.st_mtime_ns]

    return [stamp(path) for path in paths]
