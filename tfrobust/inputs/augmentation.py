"""Cuts one window from an image and its mask, and changes both alike."""

from __future__ import annotations

import dataclasses
import math

import numpy as np
from PIL import Image

from tfrobust.corpus.resizing import by_band
from tfrobust.faults import UsageError

Size = tuple[int, int]

_MOST_PIXELS_SEARCHED = 2**20


@dataclasses.dataclass(frozen=True, kw_only=True)
class Augmentation:
    """The random changes of a training sample. The defaults change nothing.

    Attributes:
        flip_horizontal: Whether half of the samples are mirrored left to right.
        flip_vertical: Whether half are mirrored top to bottom.
        rotation: The greatest turn either way, in degrees.
        scale: The least and the greatest magnification.
        colour: The greatest change of contrast, as a share; brightness and tint follow it.
    """

    flip_horizontal: bool = False
    flip_vertical: bool = False
    rotation: float = 0.0
    scale: tuple[float, float] = (1.0, 1.0)
    colour: float = 0.0

    def __post_init__(self) -> None:
        if not 0 < self.scale[0] <= self.scale[1]:
            raise UsageError(f"scale is {self.scale}. Give two numbers above 0, the lesser first.")


def cut_window(
    image: np.ndarray,
    mask: np.ndarray,
    *,
    size: Size,
    augmentation: Augmentation,
    random: np.random.Generator,
    wanted_class: int | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """Returns a random window of `size`, which holds `wanted_class` if the mask does.

    Only the pixels under the window are touched. Where it reaches past the edge, both arrays are
    mirrored, so that no label is made up.
    """
    zoom = math.exp(random.uniform(*np.log(augmentation.scale)))
    angle = math.radians(random.uniform(-augmentation.rotation, augmentation.rotation))
    covered = np.array(size) / zoom
    centre = _centre(mask, covered, wanted_class, random)
    if zoom == 1 and angle == 0:
        corner = np.round(centre - covered / 2).astype(int)
        image, mask = (_region(each, corner, corner + size) for each in (image, mask))
    else:
        image, mask = _warped(image, mask, centre, size, zoom, angle)
    for axis, may_flip in enumerate((augmentation.flip_vertical, augmentation.flip_horizontal)):
        if may_flip and random.random() < 0.5:
            image, mask = np.flip(image, axis), np.flip(mask, axis)
    if augmentation.colour:
        image = _recoloured(image, augmentation.colour, random)
    return np.ascontiguousarray(image), np.ascontiguousarray(mask)


def _centre(
    mask: np.ndarray, covered: np.ndarray, wanted_class: int | None, random: np.random.Generator
) -> np.ndarray:
    """Draws a point, and moves it until the window fits. Edges are so seen as often as the rest."""
    shape = np.array(mask.shape)
    point = random.uniform(0, shape)
    if wanted_class is not None:
        coarse = math.ceil(math.sqrt(mask.size / _MOST_PIXELS_SEARCHED))
        for step in dict.fromkeys((coarse, 1)):
            is_wanted = mask[::step, ::step] == wanted_class
            if len(places := np.flatnonzero(is_wanted)):
                pixel = np.array(divmod(random.choice(places), is_wanted.shape[1])) * step
                point = pixel + 0.5 + random.uniform(-0.3, 0.3, 2) * covered
                break
    low, high = np.sort([covered / 2, shape - covered / 2], axis=0)
    return np.clip(point, low, high)


def _region(array: np.ndarray, start: np.ndarray, stop: np.ndarray) -> np.ndarray:
    inside = array[max(start[0], 0) : stop[0], max(start[1], 0) : stop[1]]
    margins = [(max(-start[axis], 0), max(stop[axis] - array.shape[axis], 0)) for axis in (0, 1)]
    if not np.any(margins):
        return inside
    return np.pad(inside, [*margins, (0, 0)][: array.ndim], "symmetric")


def _warped(
    image: np.ndarray, mask: np.ndarray, centre: np.ndarray, size: Size, zoom: float, angle: float
) -> tuple[np.ndarray, np.ndarray]:
    cosine, sine = math.cos(angle) / zoom, math.sin(angle) / zoom
    to_source = np.array([[cosine, -sine], [sine, cosine]])
    half = np.array(size) / 2
    reach = np.abs(to_source) @ half + 1
    start, stop = np.floor(centre - reach).astype(int), np.ceil(centre + reach).astype(int)
    top, left = centre - start - to_source @ half
    matrix = cosine, sine, left, -sine, cosine, top  # Pillow takes x before y.

    def warp(picture: Image.Image, method: Image.Resampling) -> Image.Image:
        return picture.transform(size[::-1], Image.Transform.AFFINE, matrix, method)

    labels = Image.fromarray(_region(mask, start, stop).astype(np.int32))
    return (
        by_band(_region(image, start, stop), lambda band: warp(band, Image.Resampling.BILINEAR)),
        np.asarray(warp(labels, Image.Resampling.NEAREST)).astype(mask.dtype),
    )


def _recoloured(image: np.ndarray, strength: float, random: np.random.Generator) -> np.ndarray:
    """Measures changes against the window's own spread, which suits any range of values."""
    sample = image[::4, ::4].reshape(-1, image.shape[2]).astype(np.float64)
    mean, spread = sample.mean(axis=0), sample.std(axis=0)
    contrast = 1 + strength * random.uniform(-1, 1)
    shift = strength * spread * (random.uniform(-2, 2) + random.uniform(-0.3, 0.3, len(mean)))
    changed = image.astype(np.float32)
    changed *= np.float32(contrast)
    changed += (mean * (1 - contrast) + shift).astype(np.float32)
    if image.dtype != np.uint8:
        return changed
    return np.rint(changed.clip(0, 255, out=changed), out=changed).astype(np.uint8)
