"""Keeps a `guarded_map` from putting a `zip` out of step when it is read outside `fit_robust`.

Nothing is done until a sample is about to be dropped. Then the pipelines that are being read are
checked, to see whether the drop would shift one side of a zip against another.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias

import tensorflow as tf

from tfrobust.core.guards.fault_relay import FaultRelay, PendingFault
from tfrobust.core.guards.tf_private import watch_pipelines
from tfrobust.core.guards.tfdata.inspection import kinds_in, settings_in, steps_of
from tfrobust.core.guards.tfdata.pipeline_ops import parents
from tfrobust.faults import UsageError

Dataset: TypeAlias = tf.data.Dataset

ZIP_ADVICE = (
    "Images and masks could go out of step. Zip the file names first, load both files in one "
    "map, and shuffle, cache and batch after that."
)


def is_data(side: Dataset) -> bool:
    """Returns whether a side of a zip holds data, and is not the counter of `enumerate`."""
    return kinds_in(side) != {"opaque"}


class ZipWatch:
    """Watches the losses of the `guarded_map` that has this `relay`."""

    def __init__(self, relay: FaultRelay) -> None:
        self._relay, self._pipelines = relay, watch_pipelines()
        self._refusal: str | None = None

    def check(self, faults: Sequence[PendingFault], *, is_first: bool) -> None:
        """Raises `UsageError` from the first loss of a pass on, if a `zip` is reading it.

        It goes on raising, since a reader that ignores the error would get shifted pairs.
        """
        if is_first:
            self._refusal = None
        if faults and not self._refusal and self._is_zipped():
            self._refusal = str(faults[0].fault)
        if self._refusal:
            raise UsageError(
                f"guarded_map cannot drop a sample from one side of a zip: {self._refusal}\n"
                f"{ZIP_ADVICE}"
            )

    def _is_zipped(self) -> bool:
        being_read, zips = (list(filter(self._feeds, each)) for each in self._pipelines())
        # A loop inside a `tf.function` has no iterator that Python can see.
        return any(
            self._would_shift(dataset)
            for pipeline in being_read or zips
            for dataset, op in steps_of(pipeline)
            if op.kind == "zip"
        )

    def _feeds(self, dataset: Dataset) -> bool:
        return self._relay in settings_in(dataset, "relay")

    def _would_shift(self, zipped: Dataset) -> bool:
        """Returns whether a drop breaks pairs. It does not if all sides drop it, or are random."""
        sides = list(filter(is_data, parents(zipped)))
        ours = list(filter(self._feeds, sides))
        others = [side for side in sides if not self._feeds(side)]
        return any(not _are_unpaired(one, other) for one in ours for other in others)


def _are_unpaired(one: Dataset, other: Dataset) -> bool:
    """Returns whether either side has a shuffle of its own without a seed."""
    first, second = (
        {id(each) for each, op in steps_of(side) if op.settings.get("seeded") is False}
        for side in (one, other)
    )
    return first != second
