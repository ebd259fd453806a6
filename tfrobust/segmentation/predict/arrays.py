"""Predicts a file into an array."""

from __future__ import annotations

import numpy as np

from tfrobust.segmentation.data import ImageFormat, Pair, ReadLimits
from tfrobust.segmentation.data.geometry import Size
from tfrobust.segmentation.data.layouts.unlabelled import slices_of
from tfrobust.segmentation.data.reader import read_unlabelled, read_volume
from tfrobust.segmentation.predict.predictor import Predictor


def predict_file(
    predictor: Predictor,
    path: str,
    image_format: ImageFormat,
    limits: ReadLimits,
    *,
    probabilities: bool,
    output_size: Size | None,
) -> np.ndarray:
    """Returns what `Predictor.predict` does. A volume gives its slices, on the grid of its file."""
    parts = slices_of(Pair("", path, ""), image_format, limits)
    if len(parts) == 1 and not predictor.takes_volumes:
        image = read_unlabelled(parts[0], image_format, limits).image
        return predictor.predict_converted(
            image, probabilities=probabilities, output_size=output_size
        )
    volume, turn = read_volume(parts, image_format, limits), parts[0].turns[0]
    result = predictor.predict_slices(
        volume.image, volume.geometry.millimetres, probabilities, output_size
    )
    return turn.back.of_array(result) if turn else result
