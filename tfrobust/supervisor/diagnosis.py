"""Finds the files that crash or hang a process, over several restarts."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from tfrobust.faults import UsageError, say
from tfrobust.liveness.journal import Read, cleared_paths, write_brief
from tfrobust.storage import write_json
from tfrobust.supervisor.failure import Failure, Kind

_NAME = "crashes.json"
_KILLS_TO_CONVICT = 3
_LONGEST_WAIT = 10.0


@dataclasses.dataclass(frozen=True)
class _Case:
    """Files that were read at a failure, and their sizes and times then."""

    stamps: list[list[int] | None]
    kills: int = 0
    convicted_for: str | None = None


class Diagnosis:
    """The suspects and the verdicts, which are kept in `state_dir` if there is one."""

    def __init__(self, state_dir: Path | None) -> None:
        self._path = None if state_dir is None else state_dir / _NAME
        self._cases = {} if self._path is None else _load(self._path)

    def brief(self, folder: Path, hang_timeout: float) -> None:
        """Drops the cases whose files have changed, and hands the rest to a worker."""
        self._keep({paths for paths, case in self._cases.items() if case.stamps == _stamps(paths)})
        cases = self._cases.items()
        write_brief(
            folder,
            suspects={path for paths, case in cases if not case.convicted_for for path in paths},
            convicted=[(paths, case.convicted_for) for paths, case in cases if case.convicted_for],
            longest_wait=min(hang_timeout / 3, _LONGEST_WAIT),
        )

    def acquit(self, folder: Path) -> None:
        """Drops the suspects that a worker read to the end."""
        cleared = cleared_paths(folder)
        cases = self._cases.items()
        self._keep({key for key, case in cases if case.convicted_for or set(key) - cleared})

    def suspect(self, reads: Iterable[Read]) -> bool:
        """Has `reads` tried alone from now on. Returns whether any is a new suspect."""
        new = {tuple(read.paths) for read in reads} - self._cases.keys()
        self._cases.update({paths: _Case(_stamps(paths)) for paths in new})
        if new:
            self._save()
        return bool(new)

    def judge(self, reads: Sequence[Read], failure: Failure) -> bool:
        """Weighs the reads in flight of one process. Returns whether a verdict came nearer.

        Of reads that hang, the oldest began alone and the rest may only be waiting for it. SIGKILL
        may come from anyone, so it must strike the same file repeatedly.
        """
        oldest = reads[0]
        sample = [read for read in reads if read.sample == oldest.sample]
        if not oldest.on_trial or (len(sample) < len(reads) and failure.kind is not Kind.HUNG):
            return False
        paths = tuple(sample[-1].paths)
        case = self._cases.get(paths) or _Case(_stamps(paths))
        if failure.kind is Kind.KILLED and case.kills + 1 < _KILLS_TO_CONVICT:
            self._cases[paths] = dataclasses.replace(case, kills=case.kills + 1)
        else:
            self._cases[paths] = dataclasses.replace(case, convicted_for=f"it {failure.cause}")
            say(f"{' with '.join(paths)} stopped the process again when read alone: leaving it out")
        self._save()
        return True

    def _keep(self, keys: set[tuple[str, ...]]) -> None:
        if len(keys) < len(self._cases):
            self._cases = {paths: case for paths, case in self._cases.items() if paths in keys}
            self._save()

    def _save(self) -> None:
        if self._path is None:
            return
        cases = [{"paths": paths, **vars(case)} for paths, case in self._cases.items()]
        with contextlib.suppress(OSError):
            if cases:
                write_json(self._path, {"version": 1, "cases": cases})
            else:
                self._path.unlink(missing_ok=True)


def _load(path: Path) -> dict[tuple[str, ...], _Case]:
    """Reads the stored cases. Damaged ones, and those on files that cannot be seen, are retried."""
    try:
        stored = json.loads(path.read_bytes())
        if stored["version"] <= 1:
            cases = {tuple(entry.pop("paths")): _Case(**entry) for entry in stored["cases"]}
            return {paths: case for paths, case in cases.items() if all(case.stamps)}
    except (OSError, ValueError, TypeError, KeyError, AttributeError):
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
