"""Tells masks whose values number objects from those whose values are classes."""

from __future__ import annotations

import dataclasses

import numpy as np

from tfrobust.faults import UsageError
from tfrobust.segmentation.data.labels.class_list import BACKGROUND
from tfrobust.segmentation.data.labels.label_counts import LabelCounts
from tfrobust.segmentation.data.labels.masks import MaskSummary
from tfrobust.segmentation.data.labels.scheme import LabelScheme

_IDS_FOR_A_CLASS = (256, 1000)  # In KITTI, and in Cityscapes.
_MOST_REUSED = 8  # A few values are enough to give every two touching objects different ones.


class NumberedMasksError(UsageError):
    """Masks number their objects, and cannot be read as classes."""

    def __init__(self, sign: str) -> None:
        super().__init__(
            f"The masks seem to number each object: {sign}. Pass --task objects to keep them "
            "apart, --binary to make every object foreground, --masks to choose other masks, or "
            "--classes if the values are classes."
        )
        self.sign = sign


def refuse_object_numbers(label_counts: LabelCounts) -> None:
    """Raises `NumberedMasksError` where each object has a value of its own."""
    if objects := _counts_objects(label_counts):
        sign = f"the values run from 1 to n, and n goes from {objects[0]} to {objects[1]}"
    elif base := _id_base(label_counts):
        sign = f"a value is {base} times a class, plus a count"
    else:
        return
    raise NumberedMasksError(sign)


def for_objects(binary: LabelScheme, label_counts: LabelCounts) -> LabelScheme:
    """Returns the scheme under which the values of the masks tell objects apart."""
    if not binary.by_colour and (base := _id_base(label_counts)):
        values = label_counts.holders.keys() - {*binary.ignored, 65535}
        labels = sorted({0} | {value // base * base for value in values})
        names = (BACKGROUND, *(f"class {label // base}" for label in labels[1:]))
        return dataclasses.replace(
            binary, names=names, labels=tuple(labels), binary=False, numbered=True, id_base=base
        )
    most = max(map(len, label_counts.masks), default=0)
    is_numbered = most > _MOST_REUSED or bool(_counts_objects(label_counts))
    names = (BACKGROUND, "object") if binary.names[1] == "foreground" else binary.names
    return dataclasses.replace(binary, names=names, numbered=is_numbered)


def _id_base(label_counts: LabelCounts) -> int | None:
    return next((each for each in _IDS_FOR_A_CLASS if _has_ids(label_counts, each)), None)


def tells_objects_apart(masks: list[MaskSummary], scheme: LabelScheme) -> bool:
    """Returns whether the values past 1 look as if they only keep touching objects apart.

    Such a value is rare beside 1, never appears without the one before it, and lies on many
    objects of the same size, which have background around them and yet often touch a neighbour.
    """
    count = scheme.num_classes
    if count < 3 or scheme.labels != tuple(range(count)):
        return False
    totals = np.zeros((count, 3))
    for mask in (each for each in masks if each.contacts):
        if scheme.encoding.translate(mask, mask.labels) != list(
            range(min(len(mask.labels), count))
        ):
            return False
        totals[: len(mask.labels)] += np.column_stack([mask.pixels, mask.contacts])
    (pixels, runs, touching), first = totals[2:].sum(axis=0), totals[1]
    if not runs or not first[1]:
        return False
    width = pixels / runs / (first[0] / first[1])
    return bool(pixels * 2 < first[0] and 0.6 < width < 1.6 and 0.04 < touching / runs / 2 < 0.5)


def _has_ids(label_counts: LabelCounts, base: int) -> bool:
    """Returns whether the large values come in short runs, each from a multiple of `base`."""
    counted = {value for value in label_counts.holders if value > base and value % base} - {65535}
    if (
        len(counted) < 2 or base - 2 in label_counts.holders
    ):  # Many classes simply go on past `base`.
        return False
    in_runs = sum(
        all(value - 1 in labels or value % base == 1 for value in labels & counted)
        for labels in label_counts.masks
    )
    counts = {len(labels & counted) for labels in label_counts.masks}
    return in_runs >= 0.9 * len(label_counts.masks) and len(counts) >= min(
        3, len(label_counts.masks)
    )


def _counts_objects(label_counts: LabelCounts) -> tuple[int, int] | None:
    """Returns the range of n, if the values run from 1 to n in each mask and n varies widely."""
    tops = []
    for labels in label_counts.masks:
        values = labels - {0, 65535} - (set() if 254 in labels else {255})
        if values and min(values) > 0 and len(values) >= 0.9 * max(values):
            tops.append(max(values))
    if len(tops) < max(2, 0.8 * len(label_counts.masks)):
        return None
    tops.sort()
    trim = len(tops) // 10
    low, high = tops[trim], tops[-1 - trim]
    varied = len(set(tops)) >= min(3, len(tops)) and high >= max(low + 4, 1.5 * low)
    return (tops[0], tops[-1]) if varied else None
