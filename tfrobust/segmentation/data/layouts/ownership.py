"""Finds the image of each mask, where an image may have several."""

from __future__ import annotations

import collections
import os
from collections.abc import Container, Hashable, Iterator
from typing import NamedTuple

from tfrobust.segmentation.data.layouts.folder_names import meaning_of, normal
from tfrobust.segmentation.data.layouts.groups import Group
from tfrobust.segmentation.data.layouts.naming import suffixes_of
from tfrobust.segmentation.data.layouts.pairing import place_of
from tfrobust.segmentation.data.layouts.tree import stem_of


class Owned(NamedTuple):
    """A mask, its image if one is found, and the folders and the affix that set it apart."""

    mask: str
    image: str | None
    folder: str
    affix: str

    @property
    def kind(self) -> str:
        """What it has in common with a mask of each other image."""
        return "/".join(filter(None, (self.folder, self.affix)))


def with_owners(group: Group) -> Iterator[Owned]:
    """Yields each mask of a group."""
    stems = {path: normal(stem_of(os.path.basename(path))) for path in group.images}
    # Names such as a_leftImg8bit and a_gtFine_color share only their beginning.
    ending = _common_ending(list(stems.values()))
    images: dict[str, dict[tuple[Hashable, ...], str]] = collections.defaultdict(dict)
    for path, stem in stems.items():
        place = place_of(os.path.dirname(path)[len(group.image_folder) :])
        images[stem][place] = path
        images[stem.removesuffix(ending)].setdefault(place, path)
    for mask in group.masks:
        folders = list(filter(None, os.path.dirname(mask)[len(group.mask_folder) :].split(os.sep)))
        stem = normal(stem_of(os.path.basename(mask)))
        name, affix = _image_name(stem, folders, images)
        if name is None and len(group.images) == 1:
            name = stems[group.images[0]]
        place, image = (
            _nearest(place_of(os.sep.join(folders)), images[name]) if name else ((), None)
        )
        own = [
            normal(each)
            for each in folders
            if normal(each) != name
            and not meaning_of(each).split
            and not any(part in place for part in place_of(each))
        ]
        yield Owned(mask, image, "/".join(own), affix)


def _image_name(stem: str, folders: list[str], images: Container[str]) -> tuple[str | None, str]:
    """Returns the name of a mask's image, and what the mask's own name adds to it."""
    name = next((each for each in map(normal, reversed(folders)) if each in images), None)
    if name is not None:
        return name, stem.removeprefix(name)
    if stem in images:
        return stem, ""
    endings = sorted(suffixes_of(stem), key=len)
    cuts = [(stem[: -len(end)], end) for end in endings]
    cuts += [(end, stem[: -len(end)]) for end in reversed(endings)]
    return next((cut for cut in cuts if cut[0] in images), (None, stem))


def _nearest(
    place: tuple[Hashable, ...], images: dict[tuple[Hashable, ...], str]
) -> tuple[tuple[Hashable, ...], str | None]:
    """Of the images with one name, returns that whose folders the mask's folders include."""
    for fewer in (place, *(place[:i] + place[i + 1 :] for i in reversed(range(len(place))))):
        if fewer in images:
            return fewer, images[fewer]
    return next(iter(images.items())) if len(images) == 1 else ((), None)


def _common_ending(stems: list[str]) -> str:
    endings = suffixes_of(stems[0]) if len(stems) > 1 else []
    shared = [end for end in endings if all(stem.endswith(end) for stem in stems)]
    return max((end for end in shared if any(map(str.isalpha, end))), key=len, default="")
