"""Small data sets on disk, and an audit that also holds the reader to its verdicts."""

import collections
import io
import itertools
from pathlib import Path

import numpy as np
import tifffile
from PIL import Image

from tfrobust.audit import audit_dataset
from tfrobust.faults import FaultError
from tfrobust.segmentation.data import Pair, read_pair
from tfrobust.segmentation.data.reader import DEFAULT_LIMITS, read_unlabelled
from tfrobust.segmentation.data.splits.holdout import DEFAULT_SPLITS, divide
from tfrobust.segmentation.data.survey.pair_scan import ScanRequest, inspect

HEIGHT, WIDTH = 32, 48
seeds = itertools.count()


def photo(bands=3, *, dtype=np.uint8, top=255, size=(HEIGHT, WIDTH), seed=None):
    """Returns noise that differs from call to call."""
    random = np.random.default_rng(next(seeds) if seed is None else seed)
    return (random.random((*size, bands)) * top).astype(dtype).squeeze()


def stripes(*labels, dtype=np.uint8):
    """Returns a mask with a vertical stripe of each value or colour."""
    columns = np.arange(WIDTH) * len(labels) // WIDTH
    return np.array(labels, dtype)[columns][None].repeat(HEIGHT, axis=0)


def disc(value=255, size=(HEIGHT, WIDTH)):
    rows, columns = np.indices(size)
    inside = np.hypot(rows - size[0] / 2, columns - size[1] / 2) < size[0] / 3
    return (inside[..., None] * np.array(value, ndmin=1)).astype(np.uint8).squeeze()


def paletted(indices, colours):
    image = Image.fromarray(indices)
    image.putpalette(np.array(colours, np.uint8).tobytes())
    return image


def encoded(pixels, extension, **options):
    """Returns the bytes of a file. `pixels` is an array or a Pillow image."""
    buffer = io.BytesIO()
    if extension == ".npy":
        np.save(buffer, pixels)
    elif extension == ".tif" and isinstance(pixels, np.ndarray):
        tifffile.imwrite(buffer, pixels, **options)
    else:
        image = Image.fromarray(pixels) if isinstance(pixels, np.ndarray) else pixels
        image.save(buffer, Image.registered_extensions()[extension], **options)
    return buffer.getvalue()


def save(path, content, **options):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    is_bytes = isinstance(content, bytes)
    path.write_bytes(content if is_bytes else encoded(content, path.suffix.lower(), **options))
    return path


def make_set(root, masks=4, *, mask_extension=".png"):
    """Writes images/00.png with masks/00.png, and so on. `masks` is a list, or a count."""
    masks = [disc()] * masks if isinstance(masks, int) else masks
    for number, mask in enumerate(masks):
        save(root / f"images/{number:02}.png", photo())
        save(root / f"masks/{number:02}{mask_extension}", mask)
    return root


def audit(root=None, **options):
    """Audits, and asserts that the reader of training agrees on every pair."""
    report = audit_dataset(root, **options)
    errors = {(fault.code, fault.path) for fault in report.errors}
    warnings = {(fault.code, fault.path) for fault in report.findings} - errors
    usable, pixels = 0, np.zeros(len(report.classes), np.int64)
    for pair in (each for each in report.samples if each.mask):
        try:
            sample = read_pair(pair, report.scheme, report.image_format, report.limits)
        except FaultError as error:
            assert (error.fault.code, error.fault.path) in errors
            continue
        assert {(fault.code, fault.path) for fault in sample.warnings} <= warnings
        if pair.slice is None and pair.files == pair.id.files and not pair.annotation:
            kept = inspect(ScanRequest(pair, report.limits.max_pixels, False, 2**30)).kept
            again = read_pair(pair, report.scheme, report.image_format, report.limits, kept)
            assert kept is not None
            np.testing.assert_array_equal(again.mask, sample.mask, strict=True)
            assert [f.message for f in again.warnings] == [f.message for f in sample.warnings]
        assert sample.image.shape == (*sample.mask.shape, report.image_format.channels)
        assert sample.image.dtype == report.image_format.dtype
        usable += 1
        pixels += np.bincount(sample.mask.ravel(), minlength=len(pixels))[: len(pixels)]
    assert usable == report.usable
    if not {"nodata", "mask_scale"} & codes(report).keys():
        assert pixels.tolist() == [each.pixels for each in report.classes]
    return report


def read(report, position=0):
    return read_pair(report.samples[position], report.scheme, report.image_format)


def codes(report):
    return dict(collections.Counter(fault.code for fault in report.findings))


def sources(report):
    return [each.source for each in report.classes]


def names(report):
    return [each.name for each in report.classes]


def read_image(path, image_format, limits=DEFAULT_LIMITS):
    return read_unlabelled(Pair("", str(path), ""), image_format, limits)


def hold_out(pairs):
    return divide(pairs, (), DEFAULT_SPLITS).usable
