"""nnU-Net: `imagesTr` and `labelsTr`, where each channel of a case has a file of its own."""

from __future__ import annotations

import collections
import dataclasses
import os
import re
from collections.abc import Iterable

from tfrobust.faults import Fault
from tfrobust.segmentation.data.layouts.groups import Group
from tfrobust.segmentation.data.layouts.naming import name_of
from tfrobust.segmentation.data.layouts.tree import stem_of

_CHANNEL = re.compile(r"(.+)_(\d{4})")


def join_channels(group: Group) -> Group:
    """Makes one image of `a_0000`, `a_0001` and so on, where nnU-Net's folders have a mask `a`."""
    parent, folder = os.path.split(group.image_folder)
    is_named = folder.lower() in ("imagestr", "imagests")
    if not is_named and not os.path.isfile(os.path.join(parent, "dataset.json")):
        return group
    if set(map(name_of, group.masks)).isdisjoint(name_of(case_of(p)) for p in group.images):
        return group
    cases, faults = by_case(group.images)
    incomplete = {name_of(case_of(str(fault.path))) for fault in faults}
    group = group.keep_masks(lambda path: name_of(path) not in incomplete)
    return dataclasses.replace(group, images=list(cases), channels=cases, faults=tuple(faults))


def by_case(images: Iterable[str]) -> tuple[dict[str, tuple[str, ...]], list[Fault]]:
    """Returns the first channel's file of each case with the others, and the cases that lack one.

    Where the names are not those of channels, each file is a case.
    """
    alone = dict.fromkeys(images, ())
    cases: dict[str, dict[str, str]] = collections.defaultdict(dict)
    for path in sorted(alone):
        if (found := _CHANNEL.fullmatch(stem_of(path))) is None:
            return dict(alone), []
        cases[found[1]][found[2]] = path
    if sum("0000" in files for files in cases.values()) * 2 <= len(cases):
        return dict(alone), []
    votes = collections.Counter(tuple(files) for files in cases.values())
    usual = max(votes, key=lambda channels: (votes[channels], len(channels)))
    whole, faults = {}, []
    for files in cases.values():
        first, *others = files.values()
        if tuple(files) == usual:
            whole[first] = tuple(others)
        else:
            message = (
                f"the case has the channels {', '.join(files)}, and most have {', '.join(usual)}"
            )
            faults.append(Fault(code="channel_mismatch", stage="pair", path=first, message=message))
    return whole, faults


def case_of(path: str) -> str:
    """Returns a path less its extension and its channel."""
    found = _CHANNEL.fullmatch(stem_of(path))
    return found[1] if found else stem_of(path)
