"""Images and masks as 8-bit RGB pictures, to look at."""

from __future__ import annotations

import base64
import io
from collections.abc import Sequence

import numpy as np
from PIL import Image

IGNORED_COLOUR = (255, 255, 255)


def displayable(image: np.ndarray) -> np.ndarray:
    """Returns the first three bands, or the first as grey. Other depths are stretched to 8 bits."""
    bands = image[..., :3] if image.shape[-1] >= 3 else image[..., :1].repeat(3, axis=-1)
    if bands.dtype == np.uint8:
        return bands
    low, high = np.percentile(bands, [0.5, 99.5])
    return ((bands - low) * (255 / ((high - low) or 1))).clip(0, 255).astype(np.uint8)


def coloured(indices: np.ndarray, colours: Sequence[tuple[int, int, int]]) -> np.ndarray:
    """Paints each class in its colour, and any later index as ignored."""
    return np.array([*colours, IGNORED_COLOUR], np.uint8).take(indices, axis=0, mode="clip")


def overlay(picture: np.ndarray, painted_mask: np.ndarray) -> np.ndarray:
    """Lays a painted mask over a picture of its size. Black stays clear."""
    blend = (picture * 0.45 + painted_mask * 0.55).astype(np.uint8)
    return np.where(painted_mask.any(axis=-1, keepdims=True), blend, picture)


def data_uri(picture: np.ndarray) -> str:
    """Returns a picture as JPEG text for the `src` of an `img`."""
    buffer = io.BytesIO()
    Image.fromarray(picture).save(buffer, "JPEG", quality=85, subsampling=0)
    return "data:image/jpeg;base64," + base64.b64encode(buffer.getvalue()).decode()
