"""Looks into a few masks, where names alone do not say what a folder holds."""

from __future__ import annotations

import dataclasses

import numpy as np

from tfrobust.segmentation.data.errors import BadFileError
from tfrobust.segmentation.data.formats import decode_file
from tfrobust.segmentation.data.images.resizing import resize_nearest
from tfrobust.segmentation.data.labels.infer_encoding import main_labels
from tfrobust.segmentation.data.labels.masks import Mask
from tfrobust.segmentation.data.labels.to_classes import is_blended
from tfrobust.segmentation.data.options import DEFAULT_DECODE_TIMEOUT, DEFAULT_MAX_PIXELS
from tfrobust.segmentation.data.survey.workers import Crash, map_isolated

_FILES = 8
_THUMBNAIL = (64, 64)
_LARGE_SHARE = 0.3
_SAME_REGION = 0.9


@dataclasses.dataclass(frozen=True)
class MaskSample:
    """For each file that is a mask, a thumbnail of where it is on; `None` if it has more values."""

    regions: list[np.ndarray | None]
    files: int

    @property
    def are_masks(self) -> bool:
        """Whether most files are masks, and not pictures."""
        return len(self.regions) * 2 > self.files

    @property
    def are_on_or_off(self) -> bool:
        """Whether they are masks of one class."""
        return self.are_masks and all(each is not None for each in self.regions)

    @property
    def is_field_of_view(self) -> bool:
        """Whether they are all nearly the same large region."""
        if len(self.regions) < 2 or not self.are_on_or_off:
            return False
        regions = np.array(self.regions)
        usual = regions.mean(axis=0) > 0.5
        shared, either = (
            (join(regions, usual)).sum(axis=(1, 2)) for join in (np.minimum, np.maximum)
        )
        return bool(usual.mean() > _LARGE_SHARE and (shared >= _SAME_REGION * either).all())


def sample_masks(paths: list[str]) -> MaskSample:
    """Decodes a few of the files, in a worker process, since nothing is known of them yet."""
    some = paths[:: 1 + len(paths) // (_FILES + 1)][:_FILES]
    results = map_isolated(_look, some, timeout=DEFAULT_DECODE_TIMEOUT)
    return MaskSample([r[0] for _, r in results if r and not isinstance(r, Crash)], len(some))


def _look(path: str) -> list[np.ndarray | None]:
    try:
        mask = Mask(decode_file(path, max_pixels=DEFAULT_MAX_PIXELS))
        summary = mask.summary()
        if 0 < len(main_labels(summary)) <= 2:
            return [resize_nearest(mask.foreground(), _THUMBNAIL)]
    except BadFileError:
        return []
    return [] if is_blended(summary) else [None]
