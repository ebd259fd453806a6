"""Finds the masks of each image, by name and never by position.

`match_masks` finds the image of every mask, and the mask's *kind*: what its path adds to the
image's name, such as `cat` in `masks/cat/a.png`, or `_2` in `masks/a_2.png`. `mask_kinds.py` says
what several kinds mean. `masks_by_image` then collects the masks, and reports the files left over.
"""

from __future__ import annotations

import collections
import functools
import os
from collections.abc import Hashable
from typing import NamedTuple

from tfrobust.faults import Fault
from tfrobust.segmentation.data.layouts.folder_names import meaning_of, normal
from tfrobust.segmentation.data.layouts.groups import Group
from tfrobust.segmentation.data.layouts.naming import (
    Key,
    Rule,
    common_ending,
    infer_rule,
    name_of,
    split_name,
)

_Place = tuple[Hashable, ...]
"""The folders between a group's top folder and a file, spelled alike for images and masks."""
_Index = dict[str, dict[_Place, list[str]]]


class MaskFile(NamedTuple):
    """A mask, and the image that it belongs to.

    Attributes:
        path: The mask.
        images: Its image. There is none if no name fits, and several if they share the name.
        folder: The folders that the mask lies in and its image does not.
        affix: What the mask's name adds to its image's.
        follows_rule: Whether it has the name and the place that an image's only mask would have.
    """

    path: str
    images: tuple[str, ...]
    folder: str
    affix: str
    follows_rule: bool

    @property
    def kind(self) -> str:
        """The folder and the affix together."""
        return "/".join(filter(None, (self.folder, self.affix)))


def match_masks(groups: list[Group], mask_suffix: str = "") -> tuple[list[MaskFile], list[Rule]]:
    """Returns every mask with its image, and the naming rules that were inferred.

    One rule is inferred from all groups together, then another from those that it does not fit.
    """
    remaining = [_Matcher(group) for group in groups]
    masks, rules = [], []
    while remaining:
        image_keys = [key for each in remaining for key in each.image_keys]
        mask_keys = [key for each in remaining for key in each.mask_keys]
        rule = infer_rule(image_keys, mask_keys, mask_suffix)
        fitting = {each for each in remaining if rule.shared_names(each.image_keys, each.mask_keys)}
        if fitting:
            rules.append(rule)
        done = fitting or set(remaining)
        masks += [mask for each in remaining if each in done for mask in each.match(rule)]
        remaining = [each for each in remaining if each not in done]
    return masks, rules


def masks_by_image(
    groups: list[Group], masks: list[MaskFile], *, several: bool
) -> tuple[dict[str, list[MaskFile]], list[Fault]]:
    """Returns the masks of each image, which may be none, and the faults of the other files.

    Unless an image may have `several` masks, only one that follows the naming rule counts.
    """
    claims = collections.defaultdict(list)
    for mask in masks:
        claims[mask.images if several or mask.follows_rule else ()].append(mask)
    orphans = claims.pop((), [])
    found = {image: claims.get((image,), []) for group in groups for image in group.images}
    faults = []
    for images, own in claims.items():
        if len(images) > 1 or (len(own) > 1 and not several):
            faults.append(_ambiguous(images, tuple(mask.path for mask in own)))
            for image in images:
                found.pop(image, None)
    message = "no image has this mask's name"
    faults += [
        Fault(code="missing_image", stage="pair", path=m.path, message=message) for m in orphans
    ]
    return found, faults


def _ambiguous(images: tuple[str, ...], masks: tuple[str, ...]) -> Fault:
    rivals, what = (images, "images") if len(images) > 1 else (masks, "masks")
    names = " and ".join(os.path.basename(path) for path in rivals[:4])
    return Fault(
        code="ambiguous_pair",
        stage="pair",
        path=rivals[0],
        related=tuple(path for path in images + masks if path != rivals[0]),
        message=f"the {what} {names} have one name",
    )


class _Matcher:
    """Matches the masks of one group with its images."""

    def __init__(self, group: Group) -> None:
        self._group = group
        self._images = {p: (_place(p, group.image_folder), name_of(p)) for p in group.images}
        self._masks = {p: (_place(p, group.mask_folder), name_of(p)) for p in group.masks}
        # Where the two sides have no subfolder in common, names alone decide.
        image_places = {place for place, _ in self._images.values()}
        self._is_flat = image_places.isdisjoint(place for place, _ in self._masks.values())
        self.image_keys, self.mask_keys = self._keys(self._images), self._keys(self._masks)
        # A mask of a_leftImg8bit may be named a_gtFine_color.
        self._ending = common_ending([name for _, name in self._images.values()])

    def _keys(self, files: dict[str, tuple[_Place, str]]) -> list[Key]:
        keys = (((self, () if self._is_flat else place), name) for place, name in files.values())
        return list(dict.fromkeys(keys))

    def match(self, rule: Rule) -> list[MaskFile]:
        """Returns every mask of the group."""
        by_name: _Index = {}
        by_rule: _Index = {}
        for path, (place, name) in self._images.items():
            by_name.setdefault(name, {}).setdefault(place, []).append(path)
            if (shared := rule.image.remove(name)) is not None:
                by_rule.setdefault(shared, {}).setdefault(place, []).append(path)
        by_name = {name.removesuffix(self._ending): v for name, v in by_name.items()} | by_name
        return [self._match(path, rule, by_name, by_rule) for path in self._masks]

    def _match(self, path: str, rule: Rule, by_name: _Index, by_rule: _Index) -> MaskFile:
        place, name = self._masks[path]
        folders = _subfolders(path, self._group.mask_folder)
        shared = rule.mask.remove(name)
        ruled = {} if shared is None else by_rule.get(shared, {})
        # The image is named by the rule, by a folder as in masks/a/cat.png, or by part of the name.
        candidates = (
            (ruled if place in ruled else None)
            or next(filter(None, map(by_name.get, reversed(folders))), None)
            or ruled
            or by_name.get(split_name(name, by_name)[0])
        )
        images = _nearest(place, candidates or {})
        if not images and len(self._images) == 1:
            images = list(self._images)
        image_place, image_name = self._images[images[0]] if images else ((), "")
        own_names = (image_name, image_name.removesuffix(self._ending))
        own_folders = [
            folder
            for folder in folders
            if folder not in own_names
            and not meaning_of(folder).split
            and _folder_key(folder) not in image_place
        ]
        follows_rule = bool(images) and images[0] in ruled.get(image_place, ())
        follows_rule &= self._is_flat or place == image_place
        affix = split_name(name, (*own_names, shared) if follows_rule else own_names)[1]
        return MaskFile(path, tuple(images), "/".join(own_folders), affix, follows_rule)


def _nearest(place: _Place, images: dict[_Place, list[str]]) -> list[str]:
    """Of the images with one name, returns those in `place`, which may have one folder more."""
    for fewer in (place, *(place[:i] + place[i + 1 :] for i in reversed(range(len(place))))):
        if fewer in images:
            return images[fewer]
    return [path for paths in images.values() for path in paths]


def _subfolders(path: str, top: str) -> list[str]:
    return [normal(part) for part in path[len(top) :].split(os.sep)[:-1] if part]


def _place(path: str, top: str) -> _Place:
    return tuple(filter(None, map(_folder_key, _subfolders(path, top))))


@functools.lru_cache(maxsize=4096)
def _folder_key(name: str) -> Hashable:
    """Returns the same for `train_images` and `train_masks`, and `None` for a bare `masks`."""
    meaning = meaning_of(name)
    if not meaning.role and not meaning.split:
        return name
    return (meaning.split, meaning.rest) if meaning.split or meaning.rest else None
