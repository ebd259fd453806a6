"""nnU-Net: `imagesTr` and `labelsTr`, where each channel of a case has a file of its own."""

from __future__ import annotations

import collections
import os
import re
from collections.abc import Iterable

from tfrobust.faults import Fault
from tfrobust.segmentation.data.layouts.tree import stem_of

_CHANNEL = re.compile(r"(.+)_(\d{4})")


def is_nnunet(image_folder: str) -> bool:
    """Returns whether a number at the end of a name in this folder may be a channel."""
    parent, name = os.path.split(image_folder)
    return name.lower() in ("imagestr", "imagests") or os.path.isfile(
        os.path.join(parent, "dataset.json")
    )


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
