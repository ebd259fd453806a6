"""Decides whether the masks of a data set hold values, palette indices or colours."""

from __future__ import annotations

import collections
import math
from collections.abc import Callable

from tfrobust.segmentation.data.labels.colours import is_grey, unpack
from tfrobust.segmentation.data.labels.masks import SMALL_VALUES, MaskSummary
from tfrobust.segmentation.data.labels.scheme import LabelScheme


def is_few(count: int, among: int) -> bool:
    """Returns whether so many masks are odd ones, and not a part of the scheme."""
    return count <= among / 3 and count <= max(3, math.sqrt(among))


def main_labels(summary: MaskSummary) -> tuple[int, ...]:
    """Returns the labels that a mask was drawn with: of a thresholded one, the two poles."""
    if summary.blend is not None and summary.blend.poles:
        return summary.blend.poles
    return summary.labels


def shown_colours(summary: MaskSummary) -> list[int]:
    """Returns the colours of the main labels, with the noise of JPEG taken off pure ones."""
    colours = [summary.colour_of(label) for label in main_labels(summary)]
    return [_purified(colour) for colour in colours] if summary.lossy else colours


def holds_indices(summary: MaskSummary) -> bool:
    """Returns whether a mask is grey, with values too dark to have been meant as colours."""
    colours = shown_colours(summary)
    return all(c < 0 or is_grey(c) for c in colours) and any(
        c < 0 or 0 < c & 255 < SMALL_VALUES for c in colours
    )


def infer_encoding(masks: list[MaskSummary]) -> LabelScheme:
    """Returns a scheme without classes, which reads masks as most of these are meant."""
    voters = [each for each in masks if len(main_labels(each)) > 1] or [
        each for each in masks if main_labels(each)
    ]

    def those(test: Callable[[MaskSummary], bool]) -> list[MaskSummary]:
        return [each for each in voters if test(each)]

    def is_chromatic(summary: MaskSummary) -> bool:
        return summary.kind != "grey" and not all(map(is_grey, shown_colours(summary)))

    indexed = those(lambda each: each.kind == "palette")
    palette, sharing = _shared_palette(indexed)
    chromatic = those(is_chromatic)
    if len(sharing) * 2 > len(voters):
        agreeing, known = set(sharing), set(palette)
        odd = [each for each in voters if each.kind != "grey" and each not in agreeing]
        strangers = sum(not known.issuperset(shown_colours(each)) for each in odd)
        if len(odd) * 3 < len(voters) and is_few(strangers, len(voters)):
            return LabelScheme(names=(), labels=(), palette=palette)
    if len(indexed) * 2 > len(voters) and _indices_recur(indexed):
        return by_index(indexed)
    in_colour = those(lambda each: each.kind != "grey" and not holds_indices(each))
    if len(in_colour) * 2 <= len(voters) or is_few(len(chromatic), len(voters)):
        channel = _label_channel(chromatic)
        return LabelScheme(names=(), labels=(), channel=channel if len(chromatic) > 3 else None)
    channel = _label_channel(chromatic)
    return LabelScheme(names=(), labels=(), by_colour=channel is None, channel=channel)


def by_index(masks: list[MaskSummary]) -> LabelScheme:
    """Returns a scheme without classes that reads palette files by their indices alone."""
    shown = {i: each.colour_of(i) for each in masks if each.palette for i in each.labels}
    palette = tuple(shown.get(index, 0) for index in range(max(shown, default=-1) + 1))
    return LabelScheme(names=(), labels=(), palette=palette, by_index=True)


def _indices_recur(masks: list[MaskSummary]) -> bool:
    """Returns whether the same indices recur under other colours, and not the other way round."""
    uses = [(i, each.colour_of(i)) for each in masks for i in each.labels]
    if all(is_grey(colour) for _, colour in uses):  # An optimiser stores grey masks so.
        return False
    indices, colours = ({use[side] for use in uses} for side in (0, 1))
    moved = len(set(uses)) - len(colours)
    if len(colours) <= len(indices) or moved * 4 > len(colours) - len(indices):
        return False
    # An optimiser lists just the colours in use, so there the colours must also fail to recur.
    is_packed = all(each.labels == tuple(range(len(each.labels))) for each in masks)
    holders = collections.Counter(colour for _, colour in uses if colour)
    recur = sum(count for count in holders.values() if count > 1) * 2 > holders.total()
    is_tight = all(len(each.palette) <= 3 * len(each.labels) for each in masks)
    return not (recur and (is_tight or (is_packed and len(indices) == 2 < len(holders))))


def _shared_palette(masks: list[MaskSummary]) -> tuple[tuple[int, ...], list[MaskSummary]]:
    """Returns the commonest colour of each index, and the masks whose used indices have it."""
    votes: dict[int, collections.Counter[int]] = collections.defaultdict(collections.Counter)
    for mask in masks:
        for index in mask.labels:
            votes[index][mask.colour_of(index)] += 1
    usual = {index: colours.most_common(1)[0][0] for index, colours in votes.items()}
    sharing = [each for each in masks if all(each.colour_of(i) == usual[i] for i in each.labels)]
    if not sharing:
        return (), []
    fullest = max(sharing, key=lambda each: len(each.palette))
    used = {index for each in sharing for index in each.labels}
    size = len(fullest.palette) // 3
    return tuple(usual[i] if i in used else fullest.colour_of(i) for i in range(size)), sharing


def _label_channel(masks: list[MaskSummary]) -> int | None:
    """Returns the one channel that holds the labels. Plain red on black is two colours instead."""
    for channel in range(3):
        others = ~(255 << 8 * (2 - channel))
        alone = [
            each
            for each in masks
            if each.kind == "colour" and not any(c & others for c in shown_colours(each))
        ]
        values = {unpack(c)[channel] for each in alone for c in shown_colours(each)} - {0}
        if not values or not is_few(len(masks) - len(alone), len(masks)):
            continue
        if min(values) < SMALL_VALUES or (len(alone) == len(masks) and len(values) > 2):
            return channel
    return None


def _purified(colour: int) -> int:
    channels = unpack(colour)
    if max(channels) - min(channels) <= 8:
        channels = (channels[1],) * 3
    red, green, blue = (0 if c < 32 else 255 if c > 223 else c for c in channels)
    return red << 16 | green << 8 | blue
