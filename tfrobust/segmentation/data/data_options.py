"""Everything that says which samples there are and how they are read, as one object.

The audit, `segmentation_dataset` and the learner take these as keywords of the same names.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

from tfrobust.core.storage import local_copy
from tfrobust.segmentation.data.layouts.discovery import discover
from tfrobust.segmentation.data.options import LabelOptions
from tfrobust.segmentation.data.pairs import DatasetFiles
from tfrobust.segmentation.data.splits.holdout import SplitOptions

PLACE_KEYS = (
    *("data", "images", "masks", "val_images", "val_masks", "test_images", "test_masks"),
    *("splits", "regions"),
)
LAYOUT_KEYS = ("mask_suffix", "label_field")
LABEL_KEYS = ("classes", "ignore_label", "binary", "task")
SPLIT_KEYS = ("val_fraction", "group_by", "fold")


@dataclasses.dataclass(frozen=True)
class DataOptions:
    """The options of one data set.

    Attributes:
        layout: Where the files are and how they pair up, as keywords of `discover`.
        labels: How masks become classes.
        split: How the validation split is made.
    """

    layout: Mapping[str, Any]
    labels: LabelOptions
    split: SplitOptions

    @classmethod
    def of(cls, settings: Mapping[str, Any]) -> DataOptions:
        """Takes its own keys from `settings`, and fetches the files that are remote."""
        given = {key: value for key, value in settings.items() if value is not None}
        given |= {key: local_copy(given[key]) for key in (*PLACE_KEYS, "classes") if key in given}

        def picked(*keys: str) -> dict[str, Any]:
            return {key: given[key] for key in keys if key in given}

        labels, split = LabelOptions(**picked(*LABEL_KEYS)), SplitOptions(**picked(*SPLIT_KEYS))
        return cls(picked(*PLACE_KEYS, *LAYOUT_KEYS), labels, split)

    def discover(self) -> DatasetFiles:
        """Finds the pairs. Raises `UsageError` if the layout is unclear."""
        layout = dict(self.layout)
        return discover(layout.pop("data", None), **layout)
