"""Writes class indices as a mask file like those that the model was trained on."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from tfrobust.segmentation.data.geometry import Geometry
from tfrobust.segmentation.data.images.display import IGNORED_COLOUR
from tfrobust.segmentation.data.labels.colours import unpack
from tfrobust.segmentation.data.labels.scheme import LabelScheme
from tfrobust.segmentation.predict.writers.planes import is_medical, write_plane
from tfrobust.segmentation.predict.writers.predicted import Predicted

_DARKEST_VISIBLE = 64


def write(predicted: Predicted) -> list[Path]:
    """Writes `NAME.png`, or the kind of file that keeps the image's geometry."""
    labels, scheme = predicted.labels, predicted.task.scheme
    return [write_mask(predicted.stem, labels.classes, scheme, predicted.geometry)]


def write_mask(stem: Path, indices: np.ndarray, scheme: LabelScheme, geometry: Geometry) -> Path:
    """Writes a mask, and returns its path.

    Args:
        stem: The path without an extension.
        indices: Class indices. `scheme.ignore_index` becomes the ignored label, or the first class
            where the scheme has none.
        scheme: The values, palette or colours to write. Values that would all look black in a
            viewer get a palette.
        geometry: That of the image.
    """
    if is_medical(geometry):
        labels = range(scheme.num_classes) if scheme.by_colour else scheme.labels
        ignored = () if scheme.by_colour else scheme.ignored
        scheme = LabelScheme(names=scheme.names, labels=tuple(labels), ignored=ignored)
    pixels = _label_pixels(indices, scheme)
    is_plain = pixels.ndim == indices.ndim
    palette = _palette(scheme) if pixels.dtype == np.uint8 and is_plain else None
    nodata = scheme.ignored[0] if scheme.ignored and is_plain else None
    return write_plane(stem, pixels, geometry, palette=palette, nodata=nodata)


def _palette(scheme: LabelScheme) -> np.ndarray | None:
    """Returns the colour of each 8-bit value, or `None` where the values can be seen as grey."""
    if scheme.palette:
        own = [unpack(colour) for colour in scheme.palette[:256]]
        return np.array(own + [(0, 0, 0)] * (256 - len(own)), np.uint8)
    if sorted(scheme.labels)[:2][-1] >= _DARKEST_VISIBLE:
        return None
    palette = np.arange(256, dtype=np.uint8).repeat(3).reshape(256, 3)
    colours = dict(zip(scheme.labels, scheme.colours, strict=True))
    for value, colour in (colours | dict.fromkeys(scheme.ignored[:1], IGNORED_COLOUR)).items():
        palette[value] = colour
        # A file that shows only greys is read by those, so no other value may be exactly grey.
        palette[value, 2] ^= min(colour) == max(colour) != value
    return palette


def _label_pixels(indices: np.ndarray, scheme: LabelScheme) -> np.ndarray:
    labels = np.array([*scheme.labels, (*scheme.ignored, *scheme.labels)[0]])
    if scheme.by_colour:
        table = np.array([unpack(label) for label in labels], np.uint8)
    elif labels.min() < 0 or labels.max() > 65535:
        table = labels.astype(np.int32)
    elif labels.max() > 255:
        table = labels.astype(np.uint16)
    elif scheme.channel is not None:
        table = (labels[:, None] * (np.arange(3) == scheme.channel)).astype(np.uint8)
    else:
        table = labels.astype(np.uint8)
    # Indexing, unlike `take`, makes no 64-bit copy of a large scene.
    return table[np.minimum(indices, min(len(table) - 1, np.iinfo(indices.dtype).max))]
