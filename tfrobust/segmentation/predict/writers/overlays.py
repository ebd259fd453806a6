"""Writes an image with its prediction drawn on it."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from tfrobust.segmentation.data.geometry import Geometry
from tfrobust.segmentation.data.images.display import outlined, overlay
from tfrobust.segmentation.predict.writers.planes import write_plane
from tfrobust.segmentation.predict.writers.predicted import Predicted

SUFFIX = ".overlay"


def write(predicted: Predicted, pictures: np.ndarray) -> Path:
    """Draws on an RGB picture for each slice, and writes `NAME.overlay.png`, or a TIFF of them."""
    scheme = predicted.task.scheme
    for picture, (_, labels) in zip(pictures, predicted.slices(), strict=True):
        picture[:] = overlay(picture, labels.classes, scheme.tints)
        if scheme.task == "objects" and labels.detail is not None:
            picture[:] = outlined(picture, labels.detail)
    shape = predicted.geometry.shape
    return write_plane(
        Path(f"{predicted.stem}{SUFFIX}"), pictures.reshape(*shape, 3), Geometry(shape)
    )
