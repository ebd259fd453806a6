"""A folder of DICOM slices as one volume. Its axes are taken in the order of NIfTI's."""

from __future__ import annotations

import os
import warnings
from typing import Any

import numpy as np
import pydicom

from tfrobust.segmentation.data.errors import BadFileError
from tfrobust.segmentation.data.formats import decode_file
from tfrobust.segmentation.data.formats.decoded_file import DecodedFile, check_size
from tfrobust.segmentation.data.formats.stacks import Stack
from tfrobust.segmentation.data.geometry import SCANNER, Geometry, in_scanner
from tfrobust.segmentation.data.layouts.tree import read_tree

with warnings.catch_warnings():  # It calls itself experimental on import.
    warnings.simplefilter("ignore")
    from nibabel.nicom import dicomwrappers

_UNEVEN = 0.2


def unpack(folder: str, max_pixels: int) -> Stack:
    """Decodes the slices, and orders them by their position in the scanner.

    Raises:
        BadFileError: A slice is damaged or missing, or the folder holds several series.
    """
    paths = read_tree(folder).files()
    if len(paths) < 2:
        raise BadFileError("unreadable", "this is a folder, and holds no DICOM series", "read")
    slices: list[tuple[Any, np.ndarray]] = []
    for path in paths:
        slices.append(_slice(path, max_pixels))
        height, width, _ = slices[-1][1].shape
        check_size(height, width, max_pixels, bands=len(paths))
    if len({(each.get("SeriesInstanceUID"), pixels.shape) for each, pixels in slices}) > 1:
        message = "the folder holds several DICOM series. Give each a folder of its own"
        raise BadFileError("multi_page", message, "check")
    slices.sort(key=lambda each: each[0].slice_indicator)
    places = np.array([each.slice_indicator for each, _ in slices])
    steps = np.diff(places)
    usual = np.quantile(steps, 0.5, method="lower")
    if not steps.min() > 0:
        raise BadFileError("multi_page", "two slices of the series have one position", "check")
    if np.abs(steps / usual - 1).max() > _UNEVEN:
        at = int(np.abs(steps - usual).argmax())
        message = (
            f"a slice is missing: those at {places[at]:g} and {places[at + 1]:g} mm are "
            f"{steps[at]:g} mm apart, and most are {usual:g}"
        )
        raise BadFileError("truncated", message)
    first, last = slices[0][0], slices[-1][0]
    affine = first.affine[:, [1, 0, 2, 3]]
    affine[:3, 2] = (last.image_position - first.image_position) / len(steps)
    voxels = np.stack([pixels.swapaxes(0, 1) for _, pixels in slices])
    geometry = Geometry(voxels.shape[:3], in_scanner(affine, is_lps=True), SCANNER, "mm")
    return Stack(DecodedFile(pixels=voxels, geometry=geometry))


def _slice(path: str, max_pixels: int) -> tuple[Any, np.ndarray]:
    """Returns nibabel's view of a slice's header, and its pixels."""
    name = os.path.basename(path)
    try:
        pixels = decode_file(path, max_pixels=max_pixels).pixels
    except BadFileError as error:
        raise BadFileError(error.code, f"{name}: {error.message}", error.stage) from None
    try:
        header = dicomwrappers.Wrapper(pydicom.dcmread(path, stop_before_pixels=True))
        header.affine  # noqa: B018  (It raises if the position, direction or spacing is absent.)
    except (dicomwrappers.WrapperError, pydicom.errors.InvalidDicomError, ValueError, TypeError):
        raise BadFileError("corrupt", f"{name} does not give its place in the scanner") from None
    return header, pixels
