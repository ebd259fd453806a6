"""The files of a checkpoint folder: each is a whole checkpoint, named by its checksum."""

from __future__ import annotations

import concurrent.futures
import contextlib
import errno
import hashlib
import os
import re
import secrets
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

from tfrobust.core.storage import PARTIAL_PREFIX, InUse, WorkingFolder, cannot_write, held_folder
from tfrobust.core.storage.outage import Outages
from tfrobust.core.training.checkpoint.zip_file import CheckpointZip
from tfrobust.faults import Accountant, Fault

_KEPT = 3
_LARGEST_WAITED_FOR = 2**24  # A larger checkpoint is written while training goes on.


class CheckpointFolder:
    """Writes checkpoints whole or not at all, and reads the newest that is undamaged.

    A checkpoint is deleted only after a newer one has been written: if it was read whole and failed
    its checksum, or if it is no longer among the last three.
    """

    def __init__(self, folder: WorkingFolder, stage: int, accountant: Accountant) -> None:
        self._folder = folder
        self._prefix = "checkpoint" if stage == 1 else f"stage-{stage}-checkpoint"
        self._accountant = accountant
        self._number = 0
        self._damaged: set[Path] = set()
        self._writer = concurrent.futures.ThreadPoolExecutor(1, "tfrobust-checkpoint")
        self._writing: concurrent.futures.Future[None] | None = None

    @classmethod
    @contextlib.contextmanager
    def opened(
        cls, location: str | os.PathLike[str], stage: int, accountant: Accountant
    ) -> Iterator[CheckpointFolder]:
        """Holds a local or remote folder for this run alone, until its last write has ended."""
        with held_folder(location, is_result=False) as folder:
            try:
                folder.path.mkdir(exist_ok=True)
            except OSError as error:
                raise cannot_write(folder.path, error) from error
            with contextlib.suppress(OSError):  # `read` waits for a folder that cannot be listed.
                for leftover in folder.path.glob(f"{PARTIAL_PREFIX}*.zip"):
                    leftover.unlink()
            checkpoints = cls(folder, stage, accountant)
            with checkpoints._writer:
                yield checkpoints
            checkpoints._wait()

    def read(self) -> bytes:
        """Returns the newest checkpoint that passes its checksum, or nothing.

        Raises:
            TooManyFaults: If the folder or that checkpoint cannot be read for `outage_seconds`.
        """
        return Outages(self._accountant, holding="the checkpoints").insist(self._newest)

    def write(self, state: Any, on_written: Callable[[], None]) -> None:
        """Adds a checkpoint and prunes old ones. A failure is a warning, unless it is `InUse`."""
        archive = CheckpointZip(state)
        self._wait()
        self._writing = self._writer.submit(self._write, archive, on_written)
        if archive.size <= _LARGEST_WAITED_FOR:
            self._wait()

    def _newest(self) -> bytes:
        for _, checksum, path in reversed(self._listed()):
            data = _read_whole(path)
            if _checksum(hashlib.sha256(data)) == checksum:
                return data
            self._damaged.add(path)
            message = "it fails its checksum, so the one before it is used, if any"
            self._warn("checkpoint_damaged", path, message)
        return b""

    def _wait(self) -> None:
        if self._writing is not None:
            self._writing.result()

    def _write(self, archive: CheckpointZip, on_written: Callable[[], None]) -> None:
        folder = self._folder.path
        scratch = folder / f"{PARTIAL_PREFIX}{secrets.token_hex(6)}.zip"
        try:
            folder.mkdir(parents=True, exist_ok=True)
            with scratch.open("wb") as file:
                archive.write(summed := _Summed(file))
                file.flush()
                os.fsync(file.fileno())
            self._folder.confirm()
            listed = self._listed()
            # The count goes on even if the files were lost, since a remote folder may have them.
            self._number = 1 + max([self._number, *(number for number, _, _ in listed)])
            name = f"{self._prefix}-{self._number:08}-{_checksum(summed.digest)}.zip"
            scratch.replace(folder / name)
            sound = [path for _, _, path in listed if path not in self._damaged]
            for path in [*self._damaged, *sound[: 1 - _KEPT]]:
                path.unlink(missing_ok=True)
        except OSError as error:
            with contextlib.suppress(OSError):
                scratch.unlink()
            if isinstance(error, InUse):
                raise
            self._warn("checkpoint_failed", folder, f"{error.strerror or error}; training goes on")
        else:
            self._folder.sync()
            on_written()

    def _listed(self) -> list[tuple[int, str, Path]]:
        name = re.compile(rf"{self._prefix}-(\d+)-([0-9a-f]{{16}})\.zip")
        with os.scandir(self._folder.path) as entries:  # Unlike `glob`, it raises if it cannot.
            matches = [(name.fullmatch(entry.name), Path(entry.path)) for entry in entries]
        return sorted((int(match[1]), match[2], path) for match, path in matches if match)

    def _warn(self, code: str, path: Path, message: str) -> None:
        self._accountant.record(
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


def _read_whole(path: Path) -> bytes:
    try:
        data = path.read_bytes()
        if len(data) < path.stat().st_size:
            raise OSError(errno.EIO, "the read ended early")
    except OSError as error:
        remedy = "if it is lost for good, delete it, and the one before it is used"
        raise OSError(f"{path} cannot be read ({error.strerror or error}); {remedy}") from error
    return data


def _checksum(digest: Any) -> str:
    return digest.hexdigest()[:16]
