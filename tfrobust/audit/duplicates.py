"""Finds images that have the same pixels, or nearly."""

from __future__ import annotations

import collections
import os
from collections.abc import Iterable, Iterator, Sequence

from tfrobust.faults import Fault, SampleId
from tfrobust.segmentation.data import Pair, PairReport
from tfrobust.segmentation.data.images.near_duplicates import near_copies

_MOST_RELATED = 20
_SPLIT_ORDER = {"train": 0, "val": 1, "test": 2}


def find_duplicates(verdicts: Iterable[PairReport]) -> Iterator[Fault]:
    """Yields a warning for each copy: `split_leak` if its original is in another split.

    Blank images are all alike, and have a warning of their own, so they are left out.
    """
    alike: dict[bytes, list[Pair]] = collections.defaultdict(list)
    for each in verdicts:
        is_blank = any(fault.code == "constant_image" for fault in each.found.faults)
        if each.found.digest and not is_blank:
            alike[each.found.digest].append(each.pair)
    for pairs in alike.values():
        original, *copies = sorted(pairs, key=lambda pair: _SPLIT_ORDER[pair.split])
        some = dict.fromkeys(pair.image for pair in [original, *copies[:_MOST_RELATED]])
        for copy in copies:
            leaks = copy.split != original.split
            name = SampleId(os.path.basename(original.image), original.slice)
            yield Fault(
                code="split_leak" if leaks else "duplicate",
                severity="warning",
                stage="check",
                path=copy.image,
                item=copy.slice,
                related=tuple(path for path in some if path != copy.image),
                message=f"the same pixels as {name}" + f", which is in {original.split}" * leaks,
            )


def find_near_duplicates(verdicts: Sequence[PairReport], placed: Iterable[Pair]) -> Iterator[Fault]:
    """Yields a warning for each picture that is nearly another, and has no exact original.

    `placed` has the pairs in the splits that training would give them.
    """
    split_of = {pair.id: pair.split for pair in placed}
    ordered = sorted(verdicts, key=lambda each: _SPLIT_ORDER[each.pair.split])
    originals = {each.found.digest: each for each in reversed(ordered)}
    kept = [each for each in verdicts if originals[each.found.digest] is each]
    pairs = [each.pair for each in kept]
    splits = [split_of.get(pair.id, pair.split) for pair in pairs]
    sketches = [each.found.sketch for each in kept]
    for copy, original in near_copies(sketches, splits, [pair.image for pair in pairs]).items():
        name = SampleId(os.path.basename(pairs[original].image), pairs[original].slice)
        sides = f", which is in {splits[original]} while this is in {splits[copy]}"
        yield Fault(
            code="near_duplicate",
            severity="warning",
            stage="check",
            path=pairs[copy].image,
            item=pairs[copy].slice,
            related=(pairs[original].image,),
            message=f"nearly the same picture as {name}"
            + sides * (splits[copy] != splits[original]),
        )
