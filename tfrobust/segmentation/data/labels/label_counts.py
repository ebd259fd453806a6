"""Counts which masks hold which labels, and tells the classes from the strays."""

from __future__ import annotations

import collections
import dataclasses
import math

from tfrobust.segmentation.data.labels.colours import GREY, distance
from tfrobust.segmentation.data.labels.infer_encoding import (
    holds_indices,
    is_few,
    main_labels,
    shown_colours,
)
from tfrobust.segmentation.data.labels.masks import SMALL_VALUES, MaskSummary
from tfrobust.segmentation.data.labels.scheme import LabelScheme
from tfrobust.segmentation.data.labels.to_classes import LOSSY_TOLERANCE, is_blended

_VOID_VALUES = (255, 65535)
_NEAR_MISS = 12


@dataclasses.dataclass(frozen=True)
class LabelCounts:
    """The labels of a data set, in the terms of its encoding.

    Attributes:
        masks: The labels of each mask that is not empty.
        holders: For each label, the number of masks that hold it.
        thin: The labels that fill an area in no mask.
        specks: The labels that have more than a few pixels in no mask.
    """

    masks: list[frozenset[int]]
    holders: collections.Counter[int]
    thin: frozenset[int]
    specks: frozenset[int]


def count_labels(summaries: list[MaskSummary], blank: LabelScheme) -> LabelCounts:
    """Counts the masks' labels in the encoding of `blank`, a scheme without classes."""
    held: list[frozenset[int]] = []
    solid: set[int | None] = set()
    large: set[int | None] = set()
    interned: dict[frozenset[int], frozenset[int]] = {}
    tones: list[int] = []
    has_exact = any(not each.two_level and len(main_labels(each)) > 1 for each in summaries)
    for summary in sorted(summaries, key=lambda each: each.lossy):
        blend = summary.blend
        if summary.two_level and has_exact:
            continue
        if blank.by_colour and holds_indices(summary) and len(summary.labels) > 1:
            continue
        if summary.lossy:
            shown = tuple(_settled(colour, tones) for colour in shown_colours(summary))
            labels = blank.encoding.translate(MaskSummary("colour", (), ()), shown)
        elif blend is not None and not blend.poles and is_blended(summary):
            is_drawn = len(blend.solid) <= 32 and not blend.photographic
            labels = blank.encoding.translate(summary, blend.solid if is_drawn else ())
        else:
            labels = blank.encoding.translate(summary, main_labels(summary))
        if not labels or None in labels:
            continue
        exact = blend is None or blend.poles
        solid.update(
            labels if blend is None or exact else blank.encoding.translate(summary, blend.solid)
        )
        if len(labels) == len(summary.pixels):
            counts = zip(labels, summary.pixels, strict=True)
            large.update(label for label, count in counts if not summary.is_speck(count))
        else:
            large.update(labels)
        found = frozenset(label for label in labels if label is not None)
        held.append(interned.setdefault(found, found))
        if not summary.lossy and len(tones) < 8:
            tones += [c for c in shown_colours(summary) if c not in tones]
    holders = collections.Counter(label for labels in held for label in labels)
    thin, specks = (frozenset(holders.keys() - others) for others in (solid, large))
    return LabelCounts([each for each in held if each - {0}], holders, thin, specks)


def void_value(label_counts: LabelCounts, classes: set[int]) -> int | None:
    """Returns 255, or its like, where it marks unlabelled pixels beside small class values."""
    if sum(0 <= value < SMALL_VALUES for value in classes) < 2:
        return None
    step = math.gcd(*(classes - set(_VOID_VALUES)))
    for void in _VOID_VALUES:
        if void not in label_counts.holders or void - step in classes:
            continue
        holders = [labels for labels in label_counts.masks if void in labels]
        # Masks of 0 and 255 alone, among others that never hold 255, are of another encoding.
        if void != 255 or any(labels != {0, 255} for labels in holders):
            return void
    return None


def find_classes(label_counts: LabelCounts, *, by_colour: bool, ignored: set[int]) -> set[int]:
    """Returns the labels that are classes or void: all but those that break the scheme."""
    labels = label_counts.holders.keys() - ignored
    total = len(label_counts.masks)
    specks = {
        label for label in labels & label_counts.specks if label_counts.holders[label] * 2 <= total
    }
    if len(rest := labels - specks) >= 2:
        labels = rest if by_colour else rest | _fitting_values(rest, specks)
    if len(labels & label_counts.thin) >= 3 and len(labels - label_counts.thin) >= 2:
        dense = not by_colour and max(labels - {255}) < 2 * len(labels)
        labels = labels if dense else labels - label_counts.thin
    white = 255 * GREY if by_colour else 255
    if (
        sum(each - ignored <= {0, white} for each in label_counts.masks) * 2 > total
        and white in labels
    ):
        # A third value needs a good share of the masks, and must stand beside white in some.
        beside = set().union(*(each for each in label_counts.masks if white in each))
        often = {label for label in labels if label_counts.holders[label] * 3 > total}
        return {0, white} | {v for v in often if v in beside or v >= SMALL_VALUES}
    common = {v for v in labels if v == 0 or not is_few(label_counts.holders[v], total)}
    rare = labels - common
    fitting = _fitting_colours(common, rare) if by_colour else _fitting_values(common, rare)
    strays = rare - fitting
    if sum(not strays.isdisjoint(each) for each in label_counts.masks) * 3 > total:
        return labels  # So many masks are no odd ones: the set has many rare classes.
    return common | fitting


def _fitting_values(common: set[int], rare: set[int]) -> set[int]:
    """Returns the rare values that fall in the run of the common ones, or go on from it."""
    values = common - set(_VOID_VALUES)
    fitting = rare & set(_VOID_VALUES) if sum(v < SMALL_VALUES for v in values) > 1 else set()
    top = max(values, default=0)
    step = math.gcd(*values) if len(values - {0}) > 1 else 1
    if top // step >= max(SMALL_VALUES, 2 * len(values)):
        return fitting
    for value in sorted(rare - set(_VOID_VALUES)):
        if value >= 0 and value % step == 0 and value <= top + max(step, top // 2):
            fitting.add(value)
            top = max(top, value)
    return fitting


def _fitting_colours(common: set[int], rare: set[int]) -> set[int]:
    """Returns the rare colours that are neither a third in a set of two, nor a slip of another."""
    if len(common) <= 2:
        return set()
    return {c for c in rare if all(distance(c, other) > _NEAR_MISS for other in common)}


def _settled(colour: int, tones: list[int]) -> int:
    """Returns the tone already seen that JPEG may have turned into `colour`."""
    for tone in tones:
        if distance(colour, tone) <= LOSSY_TOLERANCE // 2:
            return tone
    tones.append(colour)
    return colour
