"""Converts a model of images to TFLite, and proves that the file computes the same."""

from __future__ import annotations

import contextlib
import io
import os
import warnings
from collections.abc import Callable, Sequence

import keras
import numpy as np
import tensorflow as tf

from tfrobust.segmentation.export.export import difference, keras_trials
from tfrobust.segmentation.networks.precision import in_float32
from tfrobust.segmentation.predict.errors import ExportError, first_line

_TOLERANCE = 1e-3


def to_tflite(model: keras.Model, calibration: Sequence[np.ndarray] = ()) -> bytes:
    """Returns the model in TFLite's own operations. With images to calibrate on, it is int8.

    The height and the width stay open. A float32 file is compared with Keras at two sizes.
    """
    from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

    spec = tf.TensorSpec((1, *model.input.shape[1:]), name="image")

    def forward(images: tf.Tensor) -> dict[str, tf.Tensor]:
        return {"logits": model(images, training=False)}

    with in_float32(model):
        trials = keras_trials(model, forward, [spec])
        try:
            traced = tf.function(forward, autograph=False).get_concrete_function(spec)
            frozen = convert_variables_to_constants_v2(traced)
            converter = tf.lite.TFLiteConverter.from_concrete_functions([frozen], tf.Module())
            if calibration:
                converter.optimizations = [tf.lite.Optimize.DEFAULT]
                converter.representative_dataset = lambda: ([each[None]] for each in calibration)
            with contextlib.redirect_stdout(io.StringIO()), warnings.catch_warnings():
                warnings.simplefilter("ignore")
                content = bytes(converter.convert())
            run = tflite_function(content)
            results = [run(images) for (images,), _ in trials]
        except Exception as error:  # The converter and the interpreter have errors of their own.
            raise ExportError(
                f"The model cannot be converted to TFLite: {first_line(error)[:300]}. Export ONNX."
            ) from error
    for (_, expected), got in zip(trials, results, strict=True):
        if problem := difference(expected["logits"], got, np.inf if calibration else _TOLERANCE):
            raise ExportError(f"The TFLite model fails verification: its output {problem}.")
    return content


def tflite_function(content: bytes) -> Callable[[np.ndarray], np.ndarray]:
    """Returns a function that runs a TFLite model on a batch of one image, of any size."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # It names its successor, which is a package of its own.
        interpreter = tf.lite.Interpreter(model_content=content, num_threads=os.cpu_count())
    given, taken = (
        interpreter.get_input_details()[0]["index"],
        interpreter.get_output_details()[0]["index"],
    )

    def run(images: np.ndarray) -> np.ndarray:
        interpreter.resize_tensor_input(given, images.shape)
        interpreter.allocate_tensors()
        interpreter.set_tensor(given, images.astype(np.float32))
        interpreter.invoke()
        return interpreter.get_tensor(taken)

    return run
