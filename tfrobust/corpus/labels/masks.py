"""Rasters to planes of labels, and the summary of one mask from which it is judged."""

from __future__ import annotations

import dataclasses
from typing import Literal

import numpy as np

from tfrobust.corpus.decoders.raster import Raster, Refusal
from tfrobust.corpus.images import full_palette
from tfrobust.corpus.labels.blending import Blend, measure_blend
from tfrobust.corpus.labels.colours import GREY, pack

NODATA = -(2**31)
MOST_LABELS = 4096
SMALL_VALUES = 64
_OBJECT_BYTES = 2048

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
    """

    kind: Kind
    labels: tuple[int, ...]
    pixels: tuple[int, ...]
    palette: bytes = b""
    two_level: bool = False
    lossy: bool = False
    blend: Blend | None = None

    def colour_of(self, label: int) -> int:
        """Returns the packed colour in which a viewer shows `label`, or -1 if there is none."""
        if self.kind == "palette":
            return int.from_bytes(self.palette[3 * label : 3 * label + 3], "big")
        if self.kind == "grey":
            return label * GREY if 0 <= label <= 255 else -1
        return label


class Mask:
    """One mask as runs of equal labels, which are small, and cheap to count and relabel."""

    def __init__(self, raster: Raster) -> None:
        self._header = dataclasses.replace(raster, pixels=np.empty(0))
        self._palette = None if raster.palette is None else full_palette(raster)
        plane, self._kind, self._rounded = _label_plane(raster)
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

    @property
    def nbytes(self) -> int:
        """About how much memory it takes."""
        return _OBJECT_BYTES + self._runs.nbytes + self._lengths.nbytes + 2 * self._pixels.nbytes

    def outline(self) -> Raster:
        """Returns the raster that it was made from, with blank pixels that take no memory."""
        return dataclasses.replace(self._header, pixels=np.broadcast_to(0, (*self._shape, 1)))

    def relabel(self, table: np.ndarray) -> np.ndarray:
        """Returns the plane with `table[i]` in place of `labels[i]`."""
        return table.take(self._runs).repeat(self._lengths).reshape(self._shape)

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
        if examine and (lossy or self._may_be_blended()):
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
        )

    def _may_be_blended(self) -> bool:
        if len(self.labels) < 3:
            return False
        if self._kind == "palette":
            return True
        values = self.colours().max(axis=1)
        return bool(((values >= SMALL_VALUES) & (values != 255) & (values != 65535)).any())


def _label_plane(raster: Raster) -> tuple[np.ndarray, Kind, bool]:
    """Returns one label for each pixel, its kind, and whether fractions were rounded."""
    pixels = raster.pixels
    if raster.palette is not None:
        return pixels[..., 0], "palette", False
    if raster.alpha:
        pixels = _without_alpha(pixels)
    rounded = False
    if pixels.dtype.kind == "f":
        pixels, rounded = _whole_numbers(pixels, raster.nodata)
    elif raster.nodata is not None and raster.nodata < 0:
        pixels = np.where(pixels == raster.nodata, NODATA, pixels.astype(np.int64))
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
    message = f"the mask has {bands} bands; a band for each class is not supported"
    raise Refusal("channel_mismatch", message, "check")


def _without_alpha(pixels: np.ndarray) -> np.ndarray:
    """Makes transparent pixels background. A mask painted in black has its labels in alpha."""
    colour, alpha = pixels[..., :-1], pixels[..., -1:]
    if alpha.min() == alpha.max():
        blank = alpha.max() == 0 and (colour == colour[0, 0]).all()
        return np.zeros_like(colour) if blank else colour
    visible = np.where(alpha > 0, colour, 0)
    return visible if visible.any() else alpha


def _whole_numbers(pixels: np.ndarray, tagged: float | None) -> tuple[np.ndarray, bool]:
    with np.errstate(invalid="ignore", over="ignore"):
        values = pixels.astype(np.float64)
        missing = ~(np.abs(values) < 2**31)
    if tagged is not None and tagged < 0:
        missing |= values == tagged
    values[missing] = 0
    rounded = bool((np.abs(values - np.rint(values)) > 1e-4).any())
    if rounded and values.max() <= 1:
        values *= 255
    return np.where(missing, NODATA, np.rint(values).astype(np.int64)), rounded
