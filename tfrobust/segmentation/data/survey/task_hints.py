"""Notices labels that say more than a semantic run can learn."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from tfrobust.segmentation.data.labels.masks import MaskSummary
from tfrobust.segmentation.data.labels.objects import tells_objects_apart
from tfrobust.segmentation.data.labels.scheme import LabelScheme
from tfrobust.segmentation.data.survey.pair_scan import PairReport

_HIDDEN_SHARE = 0.02  # Outlines that are drawn side by side overlap by less.
_TOUCHING_SHARE = 0.05


class BetterTask(NamedTuple):
    """A task, what a semantic run does in its place, and the evidence."""

    task: str
    loss: str
    evidence: str


def better_task(
    verdicts: Sequence[PairReport], masks: Sequence[MaskSummary], scheme: LabelScheme
) -> BetterTask | None:
    """Returns the task that would keep what a semantic run loses, if there is one."""
    if scheme.task != "semantic":
        return None
    if not scheme.binary and (share := hidden_share(verdicts)) > _HIDDEN_SHARE:
        evidence = f"{share:.0%} of the labelled pixels belong to more than one class"
        return BetterTask("multilabel", "flattens classes that overlap", evidence)
    objects, touching = (sum(each.found.objects[n] for each in verdicts) for n in (0, 1))
    merges = "merges objects that touch"
    if touching > max(_TOUCHING_SHARE * objects, 1):
        return BetterTask("objects", merges, f"{touching:,} of {objects:,} objects touch another")
    has_values = [
        len(m.labels) > 2 and not (m.legend or (m.blend and m.blend.poles)) for m in masks
    ]
    if (scheme.binary and sum(has_values) * 2 > len(masks)) or tells_objects_apart(
        list(masks), scheme
    ):
        return BetterTask("objects", merges, "the values of the masks tell objects apart")
    return None


def hidden_share(verdicts: Sequence[PairReport]) -> float:
    """Returns the share of the labelled pixels that lie under a shape of another class."""
    hidden = sum(sum(each.found.hidden.values()) for each in verdicts if each.found.hidden)
    labelled = sum(n for each in verdicts for index, n in each.class_pixels.items() if index)
    return min(hidden / max(labelled, 1), 1)
