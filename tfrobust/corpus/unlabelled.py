"""The images to predict on: which files make up each, and how many slices it has."""

from __future__ import annotations

import contextlib
from typing import BinaryIO

from tfrobust.corpus.decoders import decode_file
from tfrobust.corpus.decoders.formats import HEAD_SIZE, identify
from tfrobust.corpus.files import read_bytes, read_file
from tfrobust.corpus.images import ImageFormat
from tfrobust.corpus.layouts.nnunet import by_case, case_of
from tfrobust.corpus.options import ReadLimits
from tfrobust.corpus.pairs import Pair
from tfrobust.corpus.refusal import Refusal
from tfrobust.faults import Fault


def as_cases(
    images: list[tuple[str, str]], image_format: ImageFormat
) -> tuple[list[Pair], list[Fault]]:
    """Returns what `list_images` found as pairs without masks, and the cases that lack a channel.

    Files named `_0000`, `_0001` and so on are one image where the model takes that many channels.
    """
    stems = {path: stem for stem, path in images}
    cases, faults = by_case(stems)
    if image_format.channels > 1 and {1 + len(each) for each in cases.values()} == {
        image_format.channels
    }:
        return [
            Pair(case_of(stems[path]), path, "", channels=more) for path, more in cases.items()
        ], faults
    return [Pair(stem, path, "") for stem, path in images], []


def slices_in(path: str, limits: ReadLimits) -> int:
    """Returns the length of a volume or a stack, or 0 for any other file and for a damaged one."""
    with contextlib.suppress(Refusal):
        name = identify(read_bytes(path, HEAD_SIZE))
        if name == "NIfTI":
            return decode_file(path, max_pixels=limits.max_pixels).pages
        if name == "DICOM" or (name == "TIFF" and read_file(path, _has_second_page)):
            pages = decode_file(path, max_pixels=limits.max_pixels).pages
            return pages if pages > 1 else 0
    return 0


def _has_second_page(file: BinaryIO) -> bool:
    """Spares decoding a large scene twice."""
    import tifffile

    with (
        contextlib.suppress(Exception),
        tifffile.TiffFile(file) as tiff,
    ):  # The reader names damage.
        return len(tiff.pages) > 1 and not tiff.pages[1].aspage().is_reduced
    return False
