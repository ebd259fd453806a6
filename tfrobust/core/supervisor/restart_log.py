"""The stored record of a run's restarts."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
from pathlib import Path

from tfrobust.core.storage import write_bytes
from tfrobust.faults import UsageError

_NAME = "restarts.jsonl"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Restart:
    """One restart.

    Attributes:
        time: Seconds since 1970, UTC.
        cause: What happened to the process, such as `crashed with SIGSEGV`.
        step: The last global step that was trained, if any was reported.
        saved_step: The last global step that was saved, if any was reported.
        worker: The index of the worker that failed, in a local cluster.
    """

    time: float
    cause: str
    step: int | None = None
    saved_step: int | None = None
    worker: int | None = None


def read_restarts(state_dir: str | os.PathLike[str]) -> list[Restart]:
    """Returns the restarts recorded in a local folder, oldest first, less any damaged line."""
    path = Path(state_dir, _NAME)
    names = [field.name for field in dataclasses.fields(Restart)]
    restarts = []
    for line in path.read_bytes().splitlines() if path.is_file() else []:
        try:
            stored = json.loads(line)
            if stored["version"] <= 1:
                restarts.append(Restart(**{name: stored[name] for name in names}))
                continue
        except (ValueError, TypeError, KeyError):
            continue
        raise UsageError(f"{path} was written by a newer tfrobust. Upgrade to read it.")
    return restarts


def record_restart(state_dir: Path, restart: Restart) -> None:
    """Appends `restart` to the file. A disk error is ignored, so that the run goes on."""
    with contextlib.suppress(OSError):
        restarts = [*read_restarts(state_dir), restart]
        lines = (json.dumps({"version": 1, **vars(each)}) + "\n" for each in restarts)
        write_bytes(state_dir / _NAME, "".join(lines).encode())
