"""The files of a checkpoint folder: each is a whole checkpoint, named by its checksum."""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path

from tfrobust.faults import Fault
from tfrobust.storage import PARTIAL_PREFIX, FolderLock, WorkingFolder, working_folder, write_bytes

_NAME = re.compile(r"checkpoint-(\d+)-([0-9a-f]{16})\.zip")
_KEPT = 3


class CheckpointFolder:
    """Writes checkpoints whole or not at all, and reads the newest that is undamaged."""

    def __init__(self, folder: WorkingFolder, record: Callable[[Fault], None]) -> None:
        self._folder = folder
        self._record = record
        self._damaged: set[Path] = set()

    @classmethod
    @contextlib.contextmanager
    def opened(
        cls, location: str | os.PathLike[str], record: Callable[[Fault], None]
    ) -> Iterator[CheckpointFolder]:
        """Holds a local or remote folder for this run alone."""
        with working_folder(location) as folder, FolderLock(folder.path):
            for leftover in folder.path.glob(f"{PARTIAL_PREFIX}*.zip"):
                leftover.unlink(missing_ok=True)
            yield cls(folder, record)

    def read(self) -> bytes:
        """Returns the newest checkpoint that passes its checksum, or nothing."""
        for _, checksum, path in reversed(self._listed()):
            try:
                data = path.read_bytes()
                cause = "it fails its checksum"
                if _checksum(data) == checksum:
                    return data
            except OSError as error:
                cause = f"it cannot be read ({error.strerror})"
            self._damaged.add(path)
            self._warn("checkpoint_damaged", path, f"{cause}, so the one before it is used, if any")
        return b""

    def write(self, data: bytes) -> bool:
        """Adds a checkpoint and prunes old ones. A failure is a warning, and returns `False`."""
        listed = self._listed()
        number = listed[-1][0] + 1 if listed else 1
        try:
            write_bytes(self._folder.path / f"checkpoint-{number:08}-{_checksum(data)}.zip", data)
            sound = [path for _, _, path in listed if path not in self._damaged]
            for path in [*self._damaged, *sound[: 1 - _KEPT]]:
                path.unlink(missing_ok=True)
        except OSError as error:
            cause = error.strerror or error
            self._warn("checkpoint_failed", self._folder.path, f"{cause}; training goes on")
            return False
        self._folder.sync()
        return True

    def _listed(self) -> list[tuple[int, str, Path]]:
        matches = ((_NAME.fullmatch(path.name), path) for path in self._folder.path.glob("*.zip"))
        return sorted((int(match[1]), match[2], path) for match, path in matches if match)

    def _warn(self, code: str, path: Path, message: str) -> None:
        self._record(
            Fault(
                code=code, severity="warning", stage="checkpoint", path=str(path), message=message
            )
        )


def _checksum(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]
