"""TIFF: any depth, any number of bands, planar or tiled, one page or a stack."""

from __future__ import annotations

import dataclasses
import enum
import io
import logging
import math
import threading
from typing import Any, BinaryIO

import numpy as np
import tifffile
from tifffile import EXTRASAMPLE, PHOTOMETRIC, TIFF

from tfrobust.segmentation.data.errors import BadFileError
from tfrobust.segmentation.data.files import file_stamp
from tfrobust.segmentation.data.formats.decoded_file import DecodedFile, check_size
from tfrobust.segmentation.data.formats.tiff_geometry import read_geometry
from tfrobust.segmentation.data.geometry import Geometry

_NODATA_TAG = 42113
_JPEG_COMPRESSIONS = (6, 7, 34892)
_BROKEN_CHAIN = ("invalid page offset", "invalid offset to", "corrupted tag list")

_Index = tuple[list[list[tuple[Any, int]]], Geometry]
"""The number and the offset of the pages of each slice, and the file's geometry."""

_indexes: dict[tuple[int, ...], _Index] = {}  # Of stacks, so that each is walked only once.


class _Complaints(threading.local):
    """Collects what tifffile logs while this thread decodes, as lost pages raise no error."""

    lines: list[str] | None = None

    def filter(self, record: logging.LogRecord) -> bool:
        if self.lines is not None:
            self.lines.append(record.getMessage())
        return self.lines is None


_complaints = _Complaints()
logging.getLogger("tifffile").addFilter(_complaints)


def decode(file: BinaryIO, max_pixels: int, page: int | None) -> DecodedFile:
    """Decodes one slice. Pages declared as channels are its bands; overviews are passed over."""
    lines: list[str] = []
    _complaints.lines = lines
    try:
        # OME metadata may point at other files, which are samples of their own.
        with tifffile.TiffFile(file, _multifile=False) as tiff:
            stamp = () if isinstance(file, io.BytesIO) else file_stamp(file.fileno())
            slices, geometry = _indexes.get(stamp) or _index(tiff, lines)
            if stamp and len(slices) > 1:
                _indexes[stamp] = slices, geometry
            pages = [_page_at(tiff, *each) for each in slices[min(page or 0, len(slices) - 1)]]
            decoded = _read(tiff, pages, max_pixels)
    finally:
        _complaints.lines = None
    shape = *geometry.shape[:-2], *decoded.pixels.shape[:2]  # Pages may differ in size.
    geometry = dataclasses.replace(geometry, shape=shape)
    return dataclasses.replace(decoded, pages=len(slices), geometry=geometry)


def _index(tiff: tifffile.TiffFile, complaints: list[str]) -> _Index:
    """Walks through all the pages of the file."""
    if not len(tiff.pages) or any(sign in line for line in complaints for sign in _BROKEN_CHAIN):
        raise BadFileError("truncated", "the TIFF's list of pages runs past its end")
    slices = [[(each.index, each.offset) for each in pages] for pages in _slices(tiff)]
    return slices, read_geometry(tiff, len(slices))


def _page_at(tiff: tifffile.TiffFile, index: Any, offset: int) -> Any:
    """Returns a page without walking to it, unless tifffile has to repair it on the way."""
    if index == 0 or not offset or tiff.is_lsm:
        return tiff.pages[index]
    tiff.filehandle.seek(offset)
    return tifffile.TiffPage(tiff, index=index)


def _slices(tiff: tifffile.TiffFile) -> list[list[Any]]:
    """Returns, for each slice, the pages that are its bands."""
    first = tiff.pages.first
    if len(tiff.pages) == 1:
        if (tiff.imagej_metadata or {}).get("images", 1) > first.samplesperpixel:
            raise BadFileError("multi_page", "this ImageJ stack lists only its first page", "check")
        return [[first]]
    slices: list[list[Any]] = []
    for series in tiff.series:
        key = series.keyframe
        if slices and (key.is_reduced or key.is_mask or _is_thumbnail(key, first)):
            continue
        pages = list(series.pages)
        outer = len(series.shape) - len(key.shape)
        shape, axes = series.shape[:outer], series.axes[:outer]
        if "C" in axes and math.prod(shape) == len(pages):
            order = np.moveaxis(np.arange(len(pages)).reshape(shape), axes.index("C"), -1)
            slices += [[pages[i] for i in row] for row in order.reshape(-1, order.shape[-1])]
        else:
            slices += [[each] for each in pages]
    full_size = [each for each in slices if not each[0].keyframe.is_reduced]
    return full_size or slices


def _is_thumbnail(page: Any, first: Any) -> bool:
    """Returns whether a page has the proportions of the first, at a quarter of its size or less."""
    scale = first.imagewidth / max(page.imagewidth, 1)
    return scale >= 4 and abs(first.imagelength / scale - page.imagelength) <= 1


def _read(tiff: tifffile.TiffFile, pages: list[Any], max_pixels: int) -> DecodedFile:
    """Decodes the pages of one slice, and joins them as its bands."""
    key = pages[0].keyframe
    bands = key.samplesperpixel * len(pages)
    check_size(key.imagelength, key.imagewidth, max_pixels, bands=bands * key.imagedepth)
    if key.is_tiled:
        check_size(key.tilelength, key.tilewidth, max(max_pixels, 2**24))
    if key.imagedepth > 1:
        raise BadFileError(
            "multi_page", f"the page is a volume of {key.imagedepth} planes", "check"
        )
    planes = [_pixels(each, tiff.filehandle.size) for each in pages]
    pixels = planes[0] if len(planes) == 1 else np.concatenate(planes, axis=-1)
    one_bit = pixels.dtype == bool and key.photometric != PHOTOMETRIC.PALETTE
    if pixels.dtype == bool:
        pixels = pixels * np.uint8(255 if one_bit else 1)
    palette = inverted_from = None
    if key.photometric == PHOTOMETRIC.PALETTE and key.colormap is not None and bands == 1:
        colours = key.colormap.T
        palette = (colours >> 8 if colours.max() > 255 else colours).astype(np.uint8)
    elif key.photometric == PHOTOMETRIC.MINISWHITE and one_bit:
        pixels = ~pixels
    elif key.tags.valueof("PhotometricInterpretation") == PHOTOMETRIC.MINISWHITE:
        # The tag is asked, since tifffile also says MINISWHITE of a file that lacks it.
        inverted_from = {"u": 2**key.bitspersample - 1, "i": -1, "f": 0}[pixels.dtype.kind]
    elif key.photometric == PHOTOMETRIC.SEPARATED and bands == 4 and pixels.dtype.kind == "u":
        light = (~pixels).astype(np.float32)
        pixels = (light[..., :3] * light[..., 3:] / np.iinfo(pixels.dtype).max + 0.5).astype(
            pixels.dtype
        )
    extra = key.extrasamples
    alpha = pixels.shape[-1] in (2, 4) and len(extra) == 1 and extra[0] != EXTRASAMPLE.UNSPECIFIED
    orientation = key.tags.valueof("Orientation", 1)
    return DecodedFile(
        pixels=pixels,
        palette=palette,
        alpha=alpha,
        alpha_may_be_data=alpha,
        one_bit=one_bit,
        lossy=key.compression in _JPEG_COMPRESSIONS,
        orientation=int(orientation) if orientation in range(1, 9) else 1,
        nodata=_nodata(key),
        inverted_from=inverted_from,
    )


def _pixels(page: Any, file_size: int) -> np.ndarray:
    key = page.keyframe
    spans = list(zip(page.dataoffsets, page.databytecounts, strict=True))
    if any(start + length > file_size for start, length in spans):
        raise BadFileError("truncated", f"the TIFF is cut short after {file_size:,} bytes")
    if len(spans) < math.prod(key.chunked):
        raise BadFileError("corrupt", "the TIFF lists fewer strips or tiles than its size needs")
    if key.dtype is None or key.dtype.kind not in "biuf":
        raise BadFileError("not_an_image", "the TIFF's samples are not real numbers")
    for method, codecs in (key.compression, TIFF.DECOMPRESSORS), (key.predictor, TIFF.UNPREDICTORS):
        if isinstance(method, enum.Enum) and method != 1 and method not in codecs:
            need = f"the TIFF needs the codec {method.name}, which imagecodecs does not have here"
            raise BadFileError("missing_decoder", need)
    planes, _, height, width, samples = key.shaped
    array = page.asarray(maxworkers=1).reshape(planes, height, width, samples)
    return np.ascontiguousarray(np.moveaxis(array, 0, 2).reshape(height, width, -1))


def _nodata(page: Any) -> float | None:
    try:
        return float(str(page.tags.valueof(_NODATA_TAG)).replace(",", "."))
    except ValueError:
        return None
