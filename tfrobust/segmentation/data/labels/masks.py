"""Reads a decoded mask as a plane of labels, and summarises it for choosing the scheme."""

from __future__ import annotations

import dataclasses
from collections.abc import Container
from typing import Literal

import numpy as np

from tfrobust.segmentation.data.errors import BadFileError
from tfrobust.segmentation.data.formats.decoded_file import DecodedFile, Region
from tfrobust.segmentation.data.images.conversion import full_palette
from tfrobust.segmentation.data.labels.blending import Blend, measure_blend, nearer_second_pole
from tfrobust.segmentation.data.labels.colours import GREY, pack

FILL_VALUES = (-1, -100, -999, -9999, -32768)
MOST_LABELS = 4096
SMALL_VALUES = 64
_OBJECT_BYTES = 2048
_MOST_STRAY_PIXELS = 16
_MOST_TOLD_APART = 8
_JPEG_NOISE = 32

Kind = Literal["grey", "palette", "colour"]


@dataclasses.dataclass(frozen=True, slots=True)
class MaskSummary:
    """What one mask holds, before any scheme is known.

    Attributes:
        kind: Whether a label is a grey value, a palette index or a packed RGB colour.
        labels: The distinct labels, ascending. Empty where they are too many to be classes.
        pixels: The number of pixels of each.
        palette: The RGB bytes of each index, in a palette file.
        two_level: Whether the file knows only "off" and "on", given as 0 and 255.
        lossy: Whether the labels have been changed by compression or rounding.
        blend: The signs of blending, where there can be any.
        nodata: The label that the file's tag declares as "not measured".
        legend: The class name of each label, where the mask was drawn from an annotation.
        contacts: For each of a few labels, its runs along the rows, and how many of their ends
            touch another label than 0.
    """

    kind: Kind
    labels: tuple[int, ...]
    pixels: tuple[int, ...]
    palette: bytes = b""
    two_level: bool = False
    lossy: bool = False
    blend: Blend | None = None
    nodata: int | None = None
    legend: tuple[str, ...] = ()
    contacts: tuple[tuple[int, int], ...] = ()

    def without(self, unwanted: Container[int | None]) -> MaskSummary:
        """Returns the summary of the other labels."""
        kept = [i for i, label in enumerate(self.labels) if label not in unwanted]
        if len(kept) == len(self.labels):
            return self
        labels, pixels = (tuple(each[i] for i in kept) for each in (self.labels, self.pixels))
        return dataclasses.replace(self, labels=labels, pixels=pixels, contacts=())

    def is_speck(self, pixels: int) -> bool:
        """Returns whether so few of its pixels may be a slip of the hand."""
        return pixels <= _MOST_STRAY_PIXELS and pixels * 1000 <= sum(self.pixels)

    def colour_of(self, label: int) -> int:
        """Returns the packed colour in which a viewer shows `label`, or -1 if there is none."""
        if self.kind == "palette":
            return int.from_bytes(self.palette[3 * label : 3 * label + 3], "big")
        if self.kind == "grey":
            return label * GREY if 0 <= label <= 255 else -1
        return label


class Mask:
    """One mask as runs of equal labels, which are small, and cheap to count and relabel."""

    def __init__(self, decoded: DecodedFile) -> None:
        self._header = dataclasses.replace(decoded, pixels=np.empty(0), ignored=None)
        self._palette = None if decoded.palette is None else full_palette(decoded)
        decoded = _with_missing_ignored(decoded)
        plane, self._kind, self._rounded = _label_plane(decoded)
        self._ignored, skipped = np.empty(0, np.uint8), 0
        if decoded.ignored is not None and (skipped := int(np.count_nonzero(decoded.ignored))):
            if skipped == plane.size:
                raise all_ignored()
            # These pixels take the lowest label, and are not counted.
            plane = np.where(decoded.ignored, plane[~decoded.ignored].min(), plane)
            self._ignored = np.packbits(decoded.ignored)
        self._shape, flat = plane.shape, plane.ravel()
        ends = np.append(np.flatnonzero(flat[1:] != flat[:-1]), flat.size - 1)
        self._lengths = np.diff(ends, prepend=-1).astype(np.min_scalar_type(-flat.size - 1))
        runs = flat[ends]
        if flat.dtype == np.uint8:
            totals = np.bincount(runs, self._lengths, minlength=256)
            self.labels = np.flatnonzero(totals)
            self._pixels = totals[self.labels]
            self._runs = (np.cumsum(totals > 0) - 1).astype(np.uint8).take(runs)
        else:
            self.labels, self._runs = np.unique(runs, return_inverse=True)
            self._pixels = np.bincount(self._runs, self._lengths)
        self._pixels[0] -= skipped

    @property
    def nbytes(self) -> int:
        """About how much memory it takes."""
        arrays = self._runs, self._lengths, self.labels, self._pixels, self._ignored
        shapes = (each.inside for each in self.regions)
        return _OBJECT_BYTES + sum(each.nbytes for each in (*arrays, *shapes))

    @property
    def regions(self) -> tuple[Region, ...]:
        """The shapes that it was drawn from, if any, the largest first."""
        return self._header.regions

    def outline(self) -> DecodedFile:
        """Returns the raster that it was made from, with blank pixels that take no memory."""
        return dataclasses.replace(self._header, pixels=np.broadcast_to(0, (*self._shape, 1)))

    def relabel(self, table: np.ndarray, ignored_as: int | None = None) -> np.ndarray:
        """Returns the plane with `table[i]` in place of `labels[i]`."""
        flat = table.take(self._runs).repeat(self._lengths)
        if ignored_as is not None and self._ignored.size:
            flat[np.unpackbits(self._ignored, count=flat.size).view(bool)] = ignored_as
        return flat.reshape(self._shape)

    def foreground(self) -> np.ndarray:
        """Returns where a mask of one class is on. It may be a JPEG, or have smooth edges."""
        shown = self.colours().max(axis=1)
        is_on = shown > 0
        if self._palette is not None and is_on.all():
            is_on = self.labels > 0
        if self._header.lossy or self._rounded:
            is_on = shown > max(shown.max() / 2, _JPEG_NOISE)
        elif np.count_nonzero(is_on) > 1:
            blend = self.summary().blend
            if blend is None or not blend.poles:
                message = f"the mask holds {len(self.labels):,} values, where on and off are meant"
                raise BadFileError("label_out_of_range", message, "check")
            is_on = nearer_second_pole(self.labels, self.colours(), blend)
        return self.relabel(is_on, False)

    def colours(self) -> np.ndarray:
        """Returns each label as a point in colour space, with one axis for a grey mask."""
        if self._palette is not None:
            return self._palette[self.labels].astype(np.float32)
        if self._kind == "grey":
            return self.labels[:, None].astype(np.float32)
        return (self.labels[:, None] >> np.array([16, 8, 0]) & 255).astype(np.float32)

    def summary(self, *, examine: bool = True) -> MaskSummary:
        """Counts the labels. With `examine`, also looks for blending, which takes longer."""
        lossy = (self._header.lossy or self._rounded) and len(self.labels) > 1
        blend = None
        if examine and not self._header.legend and (lossy or self._may_be_blended()):
            ranks = self.relabel(np.arange(len(self.labels), dtype=np.int32))
            blend = measure_blend(ranks, self.labels, self.colours(), self._pixels, lossy=lossy)
        listed = 0 if lossy else MOST_LABELS if self._kind == "colour" else 2**16
        keep = len(self.labels) <= listed
        return MaskSummary(
            kind=self._kind,
            labels=tuple(self.labels.tolist()) if keep else (),
            pixels=tuple(self._pixels.astype(np.int64).tolist()) if keep else (),
            palette=b"" if self._palette is None else self._palette.tobytes(),
            two_level=self._header.one_bit or self._rounded,
            lossy=lossy,
            blend=blend,
            nodata=self._tagged(),
            legend=self._header.legend,
            contacts=self._contacts() if examine else (),
        )

    def _tagged(self) -> int | None:
        tag = self._header.nodata
        if tag is None or not 0 <= tag < 2**31 or tag % 1:
            return None
        return int(tag) * (GREY if self._kind == "colour" else 1)

    def _contacts(self) -> tuple[tuple[int, int], ...]:
        count = len(self.labels)
        if (
            not 2 <= count <= _MOST_TOLD_APART
            or self.labels[0] != 0
            or self._pixels[0] * 4 < self._pixels.sum()
        ):
            return ()
        left, right = self._runs[:-1], self._runs[1:]
        touch = (left > 0) & (right > 0)
        ends = np.bincount(np.concatenate([left[touch], right[touch]]), minlength=count)
        return tuple(zip(np.bincount(self._runs).tolist(), ends.tolist(), strict=True))

    def _may_be_blended(self) -> bool:
        if len(self.labels) < 3:
            return False
        if self._kind == "palette":
            return True
        values = self.colours().max(axis=1)
        return bool(((values >= SMALL_VALUES) & (values != 255) & (values != 65535)).any())


def all_ignored() -> BadFileError:
    """Returns the refusal of a mask that leaves nothing to learn from."""
    return BadFileError("no_valid_pixels", "every pixel of the mask is ignored", "check")


def _with_missing_ignored(decoded: DecodedFile) -> DecodedFile:
    """Marks NaN, infinity and a negative nodata value, which could be no class in any case."""
    pixels, tag = decoded.pixels, decoded.nodata
    is_negative = tag is not None and tag < 0
    if pixels.dtype.kind != "f" and not is_negative:
        return decoded
    with np.errstate(invalid="ignore", over="ignore"):
        values = pixels.astype(np.float64)
        missing = ~(np.abs(values) < 2**31) | (values == (tag if is_negative else np.nan))
    ignored = missing.any(axis=-1) | (False if decoded.ignored is None else decoded.ignored)
    return dataclasses.replace(decoded, pixels=np.where(missing, 0, pixels), ignored=ignored)


def _label_plane(decoded: DecodedFile) -> tuple[np.ndarray, Kind, bool]:
    """Returns one label for each pixel, its kind, and whether fractions were rounded."""
    pixels = decoded.pixels
    if decoded.palette is not None:
        return pixels[..., 0], "palette", False
    if decoded.alpha:
        pixels = _without_alpha(pixels)
    rounded = False
    if pixels.dtype.kind == "f":
        pixels, rounded = _whole_numbers(pixels)
    bands = pixels.shape[-1]
    if bands == 1:
        return pixels[..., 0], "grey", rounded
    if bands == 3 and (pixels.dtype == np.uint8 or 0 <= pixels.min() <= pixels.max() <= 255):
        return pack(pixels), "colour", rounded
    if (pixels == pixels[..., :1]).all():
        return pixels[..., 0], "grey", rounded
    if bands == 3 and np.count_nonzero(pixels.any(axis=(0, 1))) == 1:
        return pixels.sum(axis=-1, dtype=np.int64), "grey", rounded
    if bands == 3 and pixels.dtype == np.uint16:
        return pack(pixels >> 8), "colour", rounded
    message = f"the mask has {bands} bands, which are not each on or off"
    raise BadFileError("channel_mismatch", message, "check")


def _without_alpha(pixels: np.ndarray) -> np.ndarray:
    """Makes transparent pixels background. A mask painted in black has its labels in alpha."""
    colour, alpha = pixels[..., :-1], pixels[..., -1:]
    if alpha.min() == alpha.max():
        blank = alpha.max() == 0 and (colour == colour[0, 0]).all()
        return np.zeros_like(colour) if blank else colour
    visible = np.where(alpha > 0, colour, 0)
    return visible if visible.any() else alpha


def _whole_numbers(pixels: np.ndarray) -> tuple[np.ndarray, bool]:
    values = pixels.astype(np.float64)
    rounded = bool((np.abs(values - np.rint(values)) > 1e-4).any())
    if rounded and values.max() <= 1:
        values *= 255
    return np.rint(values).astype(np.int64), rounded
