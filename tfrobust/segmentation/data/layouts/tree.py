"""Lists the image files under a folder."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Iterator

from tfrobust.faults import Fault, UsageError
from tfrobust.segmentation.data.formats.registry import (
    FORMAT_OF_EXTENSION,
    HEAD_SIZE,
    extension_of,
    identify,
)

MOST_LEVELS = 64

_CLUTTER = {"__macosx", "__pycache__", "@eadir", "$recycle.bin", "lost+found", "thumbs.db"}
_SIDECARS = {".json", ".xml", ".yaml", ".yml", ".txt", ".csv", ".md", ".ini", ".tfw", ".prj"}
_SIDECARS |= {
    ".ovr",
    ".msk",
    ".aux",
    ".bak",
    ".tmp",
    ".part",
    ".crdownload",
    ".geojson",
    ".raw",
    ".zraw",
}


@dataclasses.dataclass(eq=False)
class Folder:
    """A folder, with the names of its image files and of its other files."""

    path: str
    images: list[str] = dataclasses.field(default_factory=list)
    others: list[str] = dataclasses.field(default_factory=list)
    children: list[Folder] = dataclasses.field(default_factory=list)
    has_images: bool = False
    fault: Fault | None = None

    @property
    def name(self) -> str:
        """The last part of the path."""
        return os.path.basename(self.path)

    def walk(self) -> Iterator[Folder]:
        """Yields this folder and all below it."""
        yield self
        for child in self.children:
            yield from child.walk()

    def files(self) -> list[str]:
        """Returns the path of every image file in and below this folder."""
        return [os.path.join(each.path, name) for each in self.walk() for name in each.images]

    def others_ending(self, *endings: str) -> list[str]:
        """Returns the path of every other file in and below this folder that has such an ending."""
        return [
            os.path.join(each.path, name)
            for each in self.walk()
            for name in each.others
            if name.lower().endswith(endings)
        ]


def read_tree(path: str, above: frozenset[str] = frozenset()) -> Folder:
    """Lists a folder and all below it. Links are followed, but for those that lead back up."""
    if len(above) > MOST_LEVELS:
        raise UsageError(
            f"Folders are nested more than {MOST_LEVELS} deep, which is the limit, in "
            f"{min(above, key=len)}. Name a folder nearer to the images."
        )
    folder = Folder(path)
    above |= {os.path.realpath(path)}
    try:
        with os.scandir(path) as listing:
            entries = sorted(listing, key=lambda entry: entry.name)
    except OSError as error:
        message = f"the folder cannot be listed: {error.strerror}"
        folder.fault = Fault(code="unreadable", stage="read", path=path, message=message)
        return folder
    for entry in entries:
        if entry.name.startswith(".") or entry.name.lower() in _CLUTTER:
            continue
        if _is_folder(entry):
            if not (entry.is_symlink() and _leads_back(entry.path, above)):
                folder.children.append(read_tree(entry.path, above))
        else:
            (folder.images if _is_image(entry) else folder.others).append(entry.name)
    folder.has_images = bool(folder.images) or any(each.has_images for each in folder.children)
    return folder


def stem_of(name: str) -> str:
    """Returns a file name less its image extension. Other dots belong to the stem."""
    extension = extension_of(name)
    return name[: -len(extension)] if extension in FORMAT_OF_EXTENSION else name


def _is_folder(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:  # A link to itself.
        return False


def _leads_back(link: str, above: frozenset[str]) -> bool:
    target = os.path.join(os.path.realpath(link), "")
    return any(os.path.join(each, "").startswith(target) for each in above)


def _is_image(entry: os.DirEntry[str]) -> bool:
    """Goes by a known extension, and by the content where the extension says nothing."""
    extension = extension_of(entry.name)
    if extension in FORMAT_OF_EXTENSION:
        return True
    if extension in _SIDECARS or extension.endswith("~"):
        return False
    try:
        if not entry.is_file():
            return False
        with open(entry.path, "rb") as file:
            return identify(file.read(HEAD_SIZE)) is not None
    except OSError:
        return False
