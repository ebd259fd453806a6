"""Judges a mask's values for its whole volume, since a slice may hold only in-between ones."""

from __future__ import annotations

import dataclasses

import numpy as np

from tfrobust.segmentation.data.errors import BadFileError
from tfrobust.segmentation.data.formats.stacks import Stack

_FEWEST_TONES = 24
_SOLID_SHARE = 0.25
_ROUNDING = 0.25  # nibabel's scaling moves a label by up to 1/510 of the greatest.


def as_labels(stack: Stack) -> Stack:
    """Makes scaled labels whole numbers, and thresholds a mask of one class with smooth edges.

    Raises:
        BadFileError: Several classes were blended, which cannot be undone.
    """
    voxels = stack.whole.pixels
    if voxels.shape[-1] != 1 or not 0 < np.ptp(voxels) < 2**31:
        return stack
    voxels = voxels[..., 0]
    values, counts = np.unique(voxels[voxels != 0], return_counts=True)
    whole = np.rint(values)
    is_whole = np.abs(values - whole).max() <= _ROUNDING and len(set(whole)) == len(values)
    if is_whole and len(values) < _FEWEST_TONES:
        return _whole_numbers(stack, whole)
    areas = _solid_counts(voxels, values)
    solid = values[(areas >= _SOLID_SHARE * counts) & (values > 0.02 * values[-1])]
    is_dense = values[-1] < 64 or len(solid) * 4 > len(values)
    if is_whole and is_dense:
        return _whole_numbers(stack, whole)
    if len(solid) and solid[0] < 0.9 * solid[-1]:
        message = (
            f"smooth resampling has blended the volume's classes into {len(values):,} values. "
            "Resample masks by nearest neighbour"
        )
        raise BadFileError("blended_mask", message, "check")
    top = float(np.median(solid)) if len(solid) else float(values[-1])
    label = round(top) if len(solid) and top > 0.9 else 1 if top < 1.5 else 255
    note = f"{len(values):,} values from smooth resampling are thresholded at {top / 2:g}"
    pixels = (voxels > top / 2)[..., None] * np.min_scalar_type(label).type(label)
    return Stack(dataclasses.replace(stack.whole, pixels=pixels, warnings=(("lossy_mask", note),)))


def _whole_numbers(stack: Stack, labels: np.ndarray) -> Stack:
    voxels = stack.whole.pixels
    if voxels.dtype.kind != "f":
        return stack
    dtype = np.int32 if labels.min() < 0 else np.min_scalar_type(int(labels.max()))
    return stack.with_pixels(np.rint(voxels).astype(dtype))


def _solid_counts(voxels: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Returns, for each value, how many of its voxels equal their neighbour along every axis."""
    axes = [axis for axis, length in enumerate(voxels.shape) if length > 1]

    def shifted(along: int | None) -> np.ndarray:
        ends = (slice(1, None) if axis == along else slice(-1) for axis in axes)
        return voxels.squeeze()[tuple(ends)]

    is_solid = shifted(None) != 0
    for axis in axes:
        is_solid &= shifted(None) == shifted(axis)
    return np.bincount(np.searchsorted(values, shifted(None)[is_solid]), minlength=len(values))
