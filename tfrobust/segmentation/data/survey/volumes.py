"""Lines a volume up with its mask in the scanner's space, and with the other volumes."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Iterable

import numpy as np

from tfrobust.segmentation.data.geometry import Geometry, Turn
from tfrobust.segmentation.data.pairs import Pair

_MOST_OFFSET = 0.75  # In voxels.


@dataclasses.dataclass(frozen=True)
class VolumeMatch:
    """How a volume and its mask lie.

    Attributes:
        image: The geometry of the volume.
        turn: What brings the mask to the volume's axes, if it lies on it and is stored otherwise.
        offset: How many voxels the mask lies from the volume, where both give a place.
        mask_axes: The mask's axes, if they differ and its header gives no place to turn it by.
    """

    image: Geometry
    turn: Turn | None = None
    offset: float = 0.0
    mask_axes: str = ""

    def slices(self, pair: Pair, axes: str) -> list[Pair]:
        """Returns the slices of the pair, with both files turned to lie along `axes`."""
        turn = self.image.turn_to(axes)
        of_mask = self.turn or turn
        if self.turn and turn:
            of_mask = Turn(self.turn.stored, turn.wanted)
        count = self.image.turned(turn).shape[0]
        return [dataclasses.replace(pair, slice=n, turns=(turn, of_mask)) for n in range(count)]


def match_volumes(image: Geometry, mask: Geometry | None) -> VolumeMatch:
    """Turns a mask only if it then lies on its volume. Any other is paired voxel by voxel."""
    image = dataclasses.replace(image, header=None)
    if mask is None or not (image.axes and mask.axes):
        return VolumeMatch(image)
    turn = None if mask.axes == image.axes else Turn(mask.axes, image.axes)
    if (offset := image.offset_of(mask.turned(turn))) <= _MOST_OFFSET:
        return VolumeMatch(image, turn)
    if mask.file_affine[:3, 3].any():
        return VolumeMatch(image, offset=offset)
    is_bare = any(np.allclose(np.abs(each.file_affine), np.eye(4)) for each in (image, mask))
    return VolumeMatch(image, mask_axes=mask.axes if turn and not is_bare else "")


def usual_axes(matches: Iterable[VolumeMatch]) -> str:
    """Returns the way that most volumes lie, or "" if none says."""
    votes = collections.Counter(each.image.axes for each in matches if each.image.axes)
    return max(sorted(votes), key=votes.__getitem__, default="")
