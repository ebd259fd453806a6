"""A zip file whose manifest holds a checksum of every other member."""

from __future__ import annotations

import hashlib
import json
import lzma
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tfrobust.faults import UsageError
from tfrobust.segmentation.predict.errors import first_line

_VERSION = 3
_FORMAT = "tfrobust-bundle"
_MANIFEST = "manifest.json"
_LARGEST_MANIFEST = 2**24
_ALWAYS_UNPACKED = 2**28
_GREATEST_EXPANSION = 20
_DAMAGE = (
    *(zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, OSError, RuntimeError),
    *(ValueError, KeyError, TypeError, OverflowError),
)


def write_archive(path: Path, members: Mapping[str, Path], facts: Mapping[str, Any]) -> None:
    """Writes `members`, and a manifest of `facts` and checksums."""
    files = {}
    with zipfile.ZipFile(path, "w") as archive:
        for name, file in members.items():
            archive.write(file, name)
            files[name] = _summary(file.read_bytes())
        manifest = {"version": _VERSION, "format": _FORMAT, **facts, "files": files}
        archive.writestr(_MANIFEST, json.dumps(manifest, indent=2, allow_nan=False) + "\n")


def check_unpacked_size(archive: zipfile.ZipFile, shown_as: str) -> None:
    """Refuses a zip file that would fill the memory. Weights hardly shrink when they are packed."""
    unpacked = sum(member.file_size for member in archive.infolist())
    packed = sum(member.compress_size for member in archive.infolist())
    if unpacked > max(_ALWAYS_UNPACKED, _GREATEST_EXPANSION * packed):
        raise UsageError(
            f"{shown_as} would unpack to {unpacked >> 20:,} MiB. The limit is "
            f"{_GREATEST_EXPANSION} times its size, or {_ALWAYS_UNPACKED >> 20} MiB if that is "
            "more. It is damaged, or was packed again: copy the original."
        )


class BundleZip:
    """Reads members by name. A name from the file is never used as a path.

    Args:
        path: The zip file.
        shown_as: What messages call it.
    """

    def __init__(self, path: Path, shown_as: str) -> None:
        self._path = path
        self.shown_as = shown_as
        self.manifest = self._read_manifest()

    def read(self, name: str) -> bytes:
        """Returns a member that agrees with the manifest. It reads no further than that allows."""
        try:
            listed = self.manifest["files"][name]
            with zipfile.ZipFile(self._path) as archive, archive.open(name) as source:
                content = source.read(listed["size"] + 1)
        except _DAMAGE as error:
            raise self.damaged(f"{name} cannot be read") from error
        if _summary(content) != listed:
            raise self.damaged(f"{name} fails its checksum")
        return content

    def damaged(self, cause: str) -> UsageError:
        """Returns the error for a bundle that cannot be trusted."""
        return UsageError(f"The bundle {self.shown_as} is damaged: {cause}. Copy it again.")

    def _read_manifest(self) -> dict[str, Any]:
        try:
            with zipfile.ZipFile(self._path) as archive:
                check_unpacked_size(archive, self.shown_as)
                manifest = {}
                if _MANIFEST in archive.namelist():
                    with archive.open(_MANIFEST) as source:
                        manifest = json.loads(source.read(_LARGEST_MANIFEST))
            is_ours = "format" in manifest and manifest["format"] == _FORMAT
            is_newer = "version" in manifest and manifest["version"] > _VERSION
        except UsageError:
            raise
        except PermissionError as error:
            raise UsageError(f"Cannot read {self.shown_as}: {error.strerror}.") from error
        except _DAMAGE as error:
            raise UsageError(
                f"{self.shown_as} is damaged, or is not a bundle ({first_line(error)}). "
                "Copy it again, or name a run folder or its bundle.zip."
            ) from error
        if is_newer:
            raise UsageError(
                f"{self.shown_as} was written by a newer tfrobust (format version "
                f"{manifest['version']}; this one reads {_VERSION}). Upgrade to read it."
            )
        if not is_ours:
            raise UsageError(
                f"{self.shown_as} is not a tfrobust bundle, or is damaged: it has no manifest. "
                "Name a run folder or its bundle.zip."
            )
        return manifest


def _summary(content: bytes) -> dict[str, Any]:
    return {"size": len(content), "sha256": hashlib.sha256(content).hexdigest()}
