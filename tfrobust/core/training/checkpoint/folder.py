"""The files of a checkpoint folder: each is a whole checkpoint, named by its checksum."""

from __future__ import annotations

import concurrent.futures
import contextlib
import hashlib
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

from tfrobust.core.storage import PARTIAL_PREFIX, FolderLock, WorkingFolder, working_folder
from tfrobust.core.training.checkpoint.zip_file import CheckpointZip
from tfrobust.faults import Fault

_KEPT = 3
_LARGEST_WAITED_FOR = 2**24  # A larger checkpoint is written while training goes on.


class CheckpointFolder:
    """Writes checkpoints whole or not at all, and reads the newest that is undamaged."""

    def __init__(self, folder: WorkingFolder, stage: int, record: Callable[[Fault], None]) -> None:
        self._folder = folder
        self._prefix = "checkpoint" if stage == 1 else f"stage-{stage}-checkpoint"
        self._record = record
        self._damaged: set[Path] = set()
        self._writer = concurrent.futures.ThreadPoolExecutor(1, "tfrobust-checkpoint")
        self._writing: concurrent.futures.Future[None] | None = None

    @classmethod
    @contextlib.contextmanager
    def opened(
        cls, location: str | os.PathLike[str], stage: int, record: Callable[[Fault], None]
    ) -> Iterator[CheckpointFolder]:
        """Holds a local or remote folder for this run alone, until its last write has ended."""
        with working_folder(location) as folder, FolderLock(folder.path):
            for leftover in folder.path.glob(f"{PARTIAL_PREFIX}*.zip"):
                leftover.unlink(missing_ok=True)
            checkpoints = cls(folder, stage, record)
            with checkpoints._writer:
                yield checkpoints
            checkpoints._wait()

    def read(self) -> bytes:
        """Returns the newest checkpoint that passes its checksum, or nothing."""
        for _, checksum, path in reversed(self._listed()):
            try:
                data = path.read_bytes()
                cause = "it fails its checksum"
                if _checksum(hashlib.sha256(data)) == checksum:
                    return data
            except OSError as error:
                cause = f"it cannot be read ({error.strerror})"
            self._damaged.add(path)
            self._warn("checkpoint_damaged", path, f"{cause}, so the one before it is used, if any")
        return b""

    def write(self, state: Any, on_written: Callable[[], None]) -> None:
        """Adds a checkpoint and prunes old ones. A failure is a warning."""
        archive = CheckpointZip(state)
        self._wait()
        self._writing = self._writer.submit(self._write, archive, on_written)
        if archive.size <= _LARGEST_WAITED_FOR:
            self._wait()

    def _wait(self) -> None:
        if self._writing is not None:
            self._writing.result()

    def _write(self, archive: CheckpointZip, on_written: Callable[[], None]) -> None:
        listed, folder = self._listed(), self._folder.path
        number = listed[-1][0] + 1 if listed else 1
        scratch = folder / f"{PARTIAL_PREFIX}{number}.zip"  # Its name needs its checksum.
        try:
            folder.mkdir(parents=True, exist_ok=True)
            with scratch.open("wb") as file:
                archive.write(summed := _Summed(file))
                file.flush()
                os.fsync(file.fileno())
            scratch.replace(folder / f"{self._prefix}-{number:08}-{_checksum(summed.digest)}.zip")
            sound = [path for _, _, path in listed if path not in self._damaged]
            for path in [*self._damaged, *sound[: 1 - _KEPT]]:
                path.unlink(missing_ok=True)
        except OSError as error:
            with contextlib.suppress(OSError):
                scratch.unlink()
            self._warn("checkpoint_failed", folder, f"{error.strerror or error}; training goes on")
        else:
            self._folder.sync()
            on_written()

    def _listed(self) -> list[tuple[int, str, Path]]:
        name = re.compile(rf"{self._prefix}-(\d+)-([0-9a-f]{{16}})\.zip")
        matches = ((name.fullmatch(path.name), path) for path in self._folder.path.glob("*.zip"))
        return sorted((int(match[1]), match[2], path) for match, path in matches if match)

    def _warn(self, code: str, path: Path, message: str) -> None:
        self._record(
            Fault(
                code=code, severity="warning", stage="checkpoint", path=str(path), message=message
            )
        )


class _Summed:
    """A file that takes the SHA-256 of what is written to it."""

    def __init__(self, file: BinaryIO) -> None:
        self.digest, self._file, self.flush = hashlib.sha256(), file, file.flush

    def write(self, data: bytes) -> int:
        self.digest.update(data)
        return self._file.write(data)


def _checksum(digest: Any) -> str:
    return digest.hexdigest()[:16]
