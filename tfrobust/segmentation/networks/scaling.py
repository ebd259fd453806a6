"""Puts the scaling of raw pixel values inside a model."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfrobust.segmentation.networks.layers.mirroring import AddMirrorImages, AverageMirrorImages
from tfrobust.segmentation.networks.preparation import network_of


@keras.saving.register_keras_serializable("tfrobust")
class InputScaling(keras.layers.Layer):
    """Subtracts a mean from each channel, and divides it by a standard deviation."""

    def __init__(self, *, mean: Sequence[float], std: Sequence[float], **layer_options: Any):
        super().__init__(**layer_options)
        self.mean = tuple(mean)
        self.std = tuple(std)

    def call(self, inputs: Any) -> Any:
        return (inputs - np.array(self.mean, "float32")) / np.array(self.std, "float32")

    def compute_output_shape(self, input_shape: tuple[int | None, ...]) -> tuple[int | None, ...]:
        return input_shape

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "mean": list(self.mean), "std": list(self.std)}


def with_input_scaling(
    model: keras.Model,
    *,
    mean: Sequence[float],
    std: Sequence[float],
    logits_output: str | int | None = None,
    average_flips: bool = False,
) -> keras.Model:
    """Returns a model from raw pixel values to float32 logits, which shares `model`'s weights.

    Args:
        model: Any Keras model with one input of images or volumes. A fixed size is kept.
        mean: The training set's mean for each channel.
        std: Its standard deviation. A constant channel, where this is 0, is only shifted.
        logits_output: Where `model` has several outputs, the name or position of the logits.
        average_flips: Whether predictions are the mean for an image and for its mirror image.
    """
    if len(mean) != len(std) or not np.isfinite([*mean, *std]).all():
        raise ValueError("mean and std need one finite number for each channel.")
    *sides, channels = _input_shape(model)
    if channels not in (None, len(mean)):
        raise ValueError(
            f"The model takes {channels} channels, and the images have {len(mean)}. "
            f"Build it for {len(mean)}."
        )
    images = keras.Input((*sides, len(mean)), name="image")
    # Raw 16-bit values overflow float16, so this layer never follows a mixed-precision policy.
    scaled = InputScaling(
        mean=[float(value) for value in mean],
        std=[float(value) if np.float32(value) > 0 else 1.0 for value in std],
        dtype="float32",
        name="input_scaling",
    )(images)
    if average_flips:
        scaled = AddMirrorImages(dtype="float32")(scaled)
    if isinstance(model, keras.Function):
        scaled = keras.tree.map_structure(lambda _: scaled, model.input)
    logits = _select(model, model(scaled), logits_output)
    if len(logits.shape) != len(images.shape):
        raise ValueError(
            f"The model gives the shape {logits.shape}, and segmentation needs "
            "(batch, height, width, classes)."
        )
    if average_flips:
        logits = AverageMirrorImages(dtype="float32")(logits)
    logits = keras.layers.Activation("linear", dtype="float32", name="logits")(logits)
    return keras.Model(images, logits, name=f"scaled_{model.name}")


def input_scaling(model: keras.Model) -> dict[str, list[float]] | None:
    """Returns the `mean` and `std` that `with_input_scaling` gave `model`, if it did."""
    for layer in network_of(model).layers:
        if isinstance(layer, InputScaling):
            return {"mean": list(layer.mean), "std": list(layer.std)}
    return None


def own_scaling(model: keras.Model, channels: int = 3) -> str | None:
    """Returns the name of the step that rescales `model`'s input before any weight, if one does."""
    is_subclassed = not isinstance(model, keras.Function | keras.Sequential)
    if is_subclassed and _call_shrinks_input(model, channels):
        return f"{type(model).__name__}.call"
    for step in model.operations if isinstance(model, keras.Function) else model.layers:
        if isinstance(step, keras.Model) and (name := own_scaling(step, channels)):
            return name
        if _rescales(step):
            return step.name
        if getattr(step, "weights", None):
            break
    return None


def _call_shrinks_input(model: keras.Model, channels: int) -> bool:
    """Traces `model`, and looks for a division such as `x / 255` ahead of the first weight."""
    spec = tf.TensorSpec((None, None, None, channels))
    try:
        with model.distribute_strategy.scope():
            traced = tf.function(lambda images: model(images, training=False))
            graph = traced.get_concrete_function(spec).graph
    except (ValueError, TypeError):  # Building the model around it will give the cause.
        return False
    waiting = [graph.inputs[0]]
    while waiting:
        for step in (pixels := waiting.pop()).consumers():
            others = [tf.get_static_value(each) for each in step.inputs if each is not pixels]
            if (not others and step.type not in ("Cast", "Identity")) or any(
                v is None for v in others
            ):
                continue
            if step.type in ("Mul", "RealDiv"):
                size = np.max(np.abs(others))
                return bool(size < 1 / 16 if step.type == "Mul" else size > 16)
            waiting += step.outputs
    return False


def _rescales(step: keras.Operation) -> bool:
    if isinstance(step, keras.layers.Lambda) and step.built and hasattr(step.input, "shape"):
        white = np.full([side or 8 for side in step.input.shape], 255, "float32")
        return all(np.max(np.abs(each)) < 16 for each in keras.tree.flatten(step(white)))
    if isinstance(step, keras.Layer):
        return isinstance(step, keras.layers.Rescaling | keras.layers.Normalization)
    return type(step).__name__ in ("Divide", "TrueDivide", "Multiply")


def _input_shape(model: keras.Model) -> tuple[int | None, ...]:
    if not (isinstance(model, keras.Function | keras.Sequential) and model.built):
        return None, None, None
    shapes = [tuple(tensor.shape) for tensor in model.inputs]
    if len(shapes) != 1 or len(shapes[0]) not in (4, 5):
        raise ValueError(
            f"The model takes {', '.join(map(str, shapes))}, and segmentation needs one input "
            "of (batch, height, width, channels)."
        )
    return shapes[0][1:]


def _select(model: keras.Model, outputs: Any, wanted: str | int | None) -> keras.KerasTensor:
    flat = list(outputs.values()) if isinstance(outputs, Mapping) else keras.tree.flatten(outputs)
    if len(flat) == 1:
        return flat[0]
    named: dict[str, keras.KerasTensor] = {}
    if isinstance(outputs, Mapping):
        named = dict(outputs)
    elif isinstance(model, keras.Function):
        named = dict(zip(model.output_names, flat, strict=True))
    positions = {str(position): output for position, output in enumerate(flat)}
    choices = {**positions, **named}
    if wanted is None or str(wanted) not in choices:
        problem = "several outputs" if wanted is None else f"no output {wanted!r}"
        raise ValueError(
            f"The model has {problem}. Set logits_output to the one that holds the logits: "
            f"{', '.join(named or positions)}."
        )
    return choices[str(wanted)]
