"""Finds the copies of a picture, which a hold-out must not divide."""

from __future__ import annotations

import collections
import re
from collections.abc import Hashable, Iterable, Mapping

_ROBOFLOW_VARIANT = re.compile(r"(.+)\.rf\.[0-9A-Za-z]{6,}")


def original_name(name: str) -> str:
    """Returns `NAME_jpg` for Roboflow's `NAME_jpg.rf.HASH`, and any other name as it is."""
    variant = _ROBOFLOW_VARIANT.fullmatch(name)
    return variant[1] if variant else name


def leaders(marks: Mapping[str, Iterable[Hashable]]) -> dict[str, str]:
    """Joins the names that share a mark, and returns for each the name that stands for its set.

    That is the shortest, since a copy is usually named as its original plus something. Names that
    are alone are left out.
    """
    holders: dict[Hashable, list[str]] = collections.defaultdict(list)
    for name, own in marks.items():
        for mark in own:
            holders[mark].append(name)
    found: dict[str, str] = {}
    for first in marks:
        members, waiting = {first}, [first]
        while waiting:
            others = {name for mark in marks[waiting.pop()] for name in holders.pop(mark, ())}
            waiting += others - members
            members |= others
        if len(members) > 1:
            shortest = min(map(original_name, members), key=lambda name: (len(name), name))
            found |= dict.fromkeys(members, shortest)
    return found
