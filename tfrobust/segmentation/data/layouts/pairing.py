"""Gives each image its own mask, by name and never by position."""

from __future__ import annotations

import collections
import dataclasses
import functools
import os
from collections.abc import Hashable

from tfrobust.faults import Fault
from tfrobust.segmentation.data.layouts.folder_names import meaning_of, normal
from tfrobust.segmentation.data.layouts.groups import Group
from tfrobust.segmentation.data.layouts.naming import Affixes, Key, Rule, infer_rule
from tfrobust.segmentation.data.layouts.tree import stem_of

_Files = dict[Key, list[str]]


@dataclasses.dataclass
class Pairing:
    """The pairs, each with its group, the rules that made them, and the files left over."""

    pairs: list[tuple[Group, str, str]] = dataclasses.field(default_factory=list)
    rules: list[Rule] = dataclasses.field(default_factory=list)
    faults: list[Fault] = dataclasses.field(default_factory=list)


def pair_groups(groups: list[Group], mask_suffix: str | None) -> Pairing:
    """Pairs all groups by one rule, and then by another those that it does not fit."""
    suffix = normal(mask_suffix) if mask_suffix else None
    keyed = {number: _keyed(number, group) for number, group in enumerate(groups)}
    result = Pairing()
    while keyed:
        rule = infer_rule(
            [key for images, _ in keyed.values() for key in images],
            [key for _, masks in keyed.values() for key in masks],
            suffix,
        )
        cores = {
            number: (_by_core(images, rule.image), _by_core(masks, rule.mask))
            for number, (images, masks) in keyed.items()
        }
        fitting = [n for n, (images, masks) in cores.items() if images.keys() & masks.keys()]
        if fitting:
            result.rules.append(rule)
        for number in fitting or cores:
            del keyed[number]
            _pair(groups[number], *cores[number], result, skip_other_masks=suffix is not None)
    return result


def _keyed(number: int, group: Group) -> tuple[_Files, _Files]:
    """Keys files by relative folder and stem; by stem alone if the two trees are unalike."""

    def keys(paths: list[str], top: str, *, flat: bool) -> _Files:
        files: _Files = collections.defaultdict(list)
        for path in paths:
            folder, name = os.path.split(path)
            place = () if flat else place_of(folder[len(top) :])
            files[(number, place), normal(stem_of(name))].append(path)
        return files

    for flat in (False, True):
        images = keys(group.images, group.image_folder, flat=flat)
        masks = keys(group.masks, group.mask_folder, flat=flat)
        if not masks or {place for place, _ in images} & {place for place, _ in masks}:
            break
    return images, masks


@functools.lru_cache(maxsize=4096)
def place_of(relative: str) -> tuple[Hashable, ...]:
    """Returns the same for `train_images/a` and `train_masks/a`, and for `val` and `valid`."""
    parts: list[Hashable] = []
    for part in filter(None, relative.split(os.sep)):
        meaning = meaning_of(part)
        if not meaning.role and not meaning.split:
            parts.append(normal(part))
        elif meaning.split or meaning.rest:
            parts.append((meaning.split, meaning.rest))
    return tuple(parts)


def _by_core(files: _Files, affixes: Affixes) -> _Files:
    """Keys files by the shared part of their stems. Those that break the rule match nothing."""
    if not affixes:
        return files
    return {
        ((place, affixes), stem) if (core := affixes.core(stem)) is None else (place, core): paths
        for (place, stem), paths in files.items()
    }


def _pair(
    group: Group, images: _Files, masks: _Files, result: Pairing, *, skip_other_masks: bool
) -> None:
    def report(code: str, path: str, message: str, related: tuple[str, ...] = ()) -> None:
        fault = Fault(code=code, stage="pair", path=path, related=related, message=message)
        result.faults.append(fault)

    for key, paths in images.items():
        partners = masks.get(key, [])
        if not partners:
            for path in paths:
                report("missing_mask", path, "no mask has this image's name")
        elif len(paths) > 1 or len(partners) > 1:
            rivals, kind = (paths, "images") if len(paths) > 1 else (partners, "masks")
            names = " and ".join(os.path.basename(path) for path in rivals[:4])
            related = tuple(path for path in paths + partners if path != rivals[0])
            report("ambiguous_pair", rivals[0], f"the {kind} {names} have one name", related)
        else:
            result.pairs.append((group, paths[0], partners[0]))
    for key, paths in masks.items():
        breaks_rule = isinstance(key[0], tuple) and isinstance(key[0][1], Affixes)
        if key not in images and not (skip_other_masks and breaks_rule):
            for path in paths:
                report("missing_image", path, "no image has this mask's name")
