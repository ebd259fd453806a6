"""The images to predict on: which files make up each, and how many slices it has."""

from __future__ import annotations

import contextlib
import dataclasses
import os
from typing import BinaryIO

from tfrobust.faults import Fault, UsageError
from tfrobust.segmentation.data.errors import BadFileError
from tfrobust.segmentation.data.files import read_bytes, read_file, relative
from tfrobust.segmentation.data.formats import decode_file
from tfrobust.segmentation.data.formats.decoded_file import geometry_of
from tfrobust.segmentation.data.formats.registry import HEAD_SIZE, VOLUME_FORMATS, identify
from tfrobust.segmentation.data.images.conversion import ImageFormat
from tfrobust.segmentation.data.labels.masks import Mask
from tfrobust.segmentation.data.layouts.case_folders import by_folder
from tfrobust.segmentation.data.layouts.discovery import NO_LISTS, discover
from tfrobust.segmentation.data.layouts.folder_names import meaning_of, names_a_mask
from tfrobust.segmentation.data.layouts.nnunet import by_case, case_of
from tfrobust.segmentation.data.options import DEFAULT_MAX_PIXELS, PathLike, ReadLimits
from tfrobust.segmentation.data.pairs import Pair

_MASKS_OPENED = 3
_MOST_LABELS = 64


def without_masks(root: PathLike, found: list[tuple[str, str]]) -> list[tuple[str, str]]:
    """Returns what `list_images` found, less the masks if `root` is a data set.

    Images that have no mask stay. Where the layout is unclear, the names of the folders decide.
    """
    top = os.path.abspath(root)
    try:
        dataset_files = discover(top, splits=NO_LISTS) if os.path.isdir(top) else None
    except UsageError:
        dataset_files = None
    pairs, faults = (dataset_files.pairs, dataset_files.faults) if dataset_files else ((), ())
    images = {path for pair in pairs for path in (pair.image, *pair.channels)}
    images |= {fault.path for fault in faults if fault.code == "missing_mask" and fault.path}
    masks = {path for pair in pairs for path in pair.files} - images
    masks &= {path for _, path in found}
    mixed = set(map(os.path.dirname, images))
    # Among the images, "a.png" or "a_left.png" beside "a.jpg" may be one more photograph.
    doubtful = [p for p in masks if os.path.dirname(p) in mixed]
    if not all(map(_holds_labels, sorted(doubtful)[:_MASKS_OPENED])):
        masks.difference_update(doubtful)
    beside = set(map(os.path.dirname, masks)) - mixed

    def is_mask(path: str) -> bool:
        is_named = _role_of(path, top) in ("mask", "preview")
        return path not in images and (path in masks or is_named or os.path.dirname(path) in beside)

    return [(stem, path) for stem, path in found if not is_mask(path)] or found


def _holds_labels(path: str) -> bool:
    """Returns whether a file is named as a mask, or has as few values as one."""
    if names_a_mask(os.path.basename(path)):
        return True
    with contextlib.suppress(BadFileError):
        return len(Mask(decode_file(path, max_pixels=DEFAULT_MAX_PIXELS)).labels) <= _MOST_LABELS
    return False


def _role_of(path: str, top: str) -> str | None:
    """Returns what the deepest folder that says so holds: images, masks or previews."""
    roles = (meaning_of(name).role for name in reversed(relative(path, top).split(os.sep)[:-1]))
    return next(filter(None, roles), None)


def as_cases(
    images: list[tuple[str, str]], image_format: ImageFormat
) -> tuple[list[Pair], list[Fault]]:
    """Returns what `list_images` found as pairs without masks, and the cases that lack a channel.

    Files named `_0000`, `_0001` and so on, or the volumes in a case's folder, are one image where
    the model takes that many channels.
    """
    stems = {path: stem for stem, path in images}
    for join in (by_case, by_folder) if image_format.channels > 1 else ():
        cases, faults = join(stems)
        if {1 + len(each) for each in cases.values()} == {image_format.channels}:
            return [
                Pair(_case_name(stems[path], path), path, "", channels=more)
                for path, more in cases.items()
            ], faults
    return [Pair(stem, path, "") for stem, path in images], []


def _case_name(stem: str, path: str) -> str:
    if case_of(stem) != stem:
        return case_of(stem)
    return os.path.dirname(stem) or os.path.basename(os.path.dirname(path))


def slices_of(image: Pair, image_format: ImageFormat, limits: ReadLimits) -> list[Pair]:
    """Returns the slices of a volume or a stack, turned as the model has learned them.

    Any other file, and a damaged one, is returned as it is.
    """
    path = image.image
    with contextlib.suppress(BadFileError):
        name = "NIfTI" if os.path.isdir(path) else identify(read_bytes(path, HEAD_SIZE))
        is_stack = name == "DICOM" or (name == "TIFF" and read_file(path, _has_second_page))
        if is_stack or name in VOLUME_FORMATS:
            geometry = geometry_of(decode_file(path, max_pixels=limits.max_pixels))
            turn = geometry.turn_to(image_format.axes)
            if geometry.is_stack:
                count = geometry.turned(turn).shape[0]
                return [
                    dataclasses.replace(image, slice=n, turns=(turn, None)) for n in range(count)
                ]
    return [image]


def _has_second_page(file: BinaryIO) -> bool:
    """Spares decoding a large scene twice."""
    import tifffile

    with (
        contextlib.suppress(Exception),
        tifffile.TiffFile(file) as tiff,
    ):  # The reader names damage.
        return len(tiff.pages) > 1 and not tiff.pages[1].aspage().is_reduced
    return False
