"""A segmentation model as a function of arrays, whether Keras or ONNX Runtime runs it."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from tfrobust.faults import UsageError
from tfrobust.segmentation.predict.preparation import Preparation

if TYPE_CHECKING:
    import keras

    from tfrobust.segmentation.export.backend import Model

Shape = tuple[int | None, ...]


@dataclasses.dataclass(frozen=True)
class Runtime:
    """A function from a float32 batch of images to logits, and the shapes that it declares.

    It runs a model's network alone. `preparation` is what the whole model does to images first.
    """

    run: Callable[[np.ndarray], np.ndarray]
    input_shape: Shape
    output_shape: Shape
    preparation: Preparation = dataclasses.field(default_factory=Preparation)


def keras_runtime(model: keras.Model) -> Runtime:
    """Traces `model` once for all sizes. Later changes to its weights are seen."""
    import tensorflow as tf

    from tfrobust.segmentation.networks import lone_images
    from tfrobust.segmentation.networks.layers.mirroring import AddMirrorImages
    from tfrobust.segmentation.networks.preparation import network_of

    preparation = Preparation()
    if (network := network_of(model)) is not model:
        model, preparation = network, Preparation.from_dict(model.layers[1].settings)
    _require_one_to_one(
        [each.shape for each in model.inputs], [each.shape for each in model.outputs]
    )
    shape, call = tuple(model.inputs[0].shape), model
    is_doubled = any(isinstance(layer, AddMirrorImages) for layer in model.layers)
    if lone_images.are_slow() and shape[0] is None and len(shape) == 4 and not is_doubled:
        call = functools.partial(lone_images.at_least_two, model)

    @tf.function(input_signature=[tf.TensorSpec(shape)], autograph=False)
    def forward(images: tf.Tensor) -> tf.Tensor:
        return tf.cast(tf.nest.flatten(call(images, training=False))[0], tf.float32)

    logits_shape = tuple(model.outputs[0].shape)
    return Runtime(lambda images: forward(images).numpy(), shape, logits_shape, preparation)


def onnx_runtime(model: Model) -> Runtime:
    """Loads `model` into ONNX Runtime, with no fallback and without TensorFlow."""
    from tfrobust.segmentation.export.backend import Backend, as_proto
    from tfrobust.segmentation.export.engines import dimensions
    from tfrobust.segmentation.export.outer_steps import split

    proto, preparation = split(as_proto(model))
    if any(tensor.external_data for tensor in proto.graph.initializer):
        raise UsageError("The ONNX model takes its weights from other files, which are not read.")
    inputs, outputs = (
        [dimensions(each) or () for each in side]
        for side in (proto.graph.input, proto.graph.output)
    )
    _require_one_to_one(inputs, outputs)
    prepared = Backend.prepare(proto, runtime="onnxruntime")
    return Runtime(lambda images: prepared.run([images])[0], inputs[0], outputs[0], preparation)


def _require_one_to_one(inputs: list[Shape], outputs: list[Shape]) -> None:
    if [len(shape) for shape in (*inputs, *outputs)] not in ([4, 4], [5, 5]):
        raise UsageError(
            f"The model maps {inputs} to {outputs}. Prediction needs one NHWC input and one "
            "NHWC output of logits."
        )
