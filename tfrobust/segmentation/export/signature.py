"""Works out what a Keras model takes, and makes inputs to test an export with."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfrobust.faults import UsageError
from tfrobust.segmentation.networks import input_scaling

# For each trial, the size of an open dimension at axis 0, 1, 2 and so on. Odd sizes come first,
# since they expose padding faults. The last suit models that need multiples of a large stride.
_TRIAL_SIZES = ((1, 37, 45), (2, 64, 96), (3, 96, 64), (1, 128, 128), (2, 256, 256), (1, 512, 512))


def input_signature(model: keras.Model, given: Any = None) -> Any:
    """Returns a `tf.TensorSpec` for each input, nested as the model takes them."""
    if given is not None:
        if isinstance(given, list | tuple) and len(given) == 1:
            given = given[0]
        return keras.tree.map_structure(_as_spec, given)
    if model.built and isinstance(model, keras.Sequential):
        spec = _as_spec(model.inputs[0])
        # One with no Input layer holds the shape of the first batch that it happened to see.
        return spec if spec.shape[0] is None else _opened(model, spec)
    if isinstance(model, keras.Function):
        return keras.tree.map_structure(_as_spec, model.input)
    built_with = model.get_build_config() if model.built else None
    shapes = (built_with or {}).get("input_shape")
    if shapes is None:
        raise UsageError(
            "The model's inputs are not known. Call it once on a batch, or pass input_signature."
        )
    specs = keras.tree.map_shape_structure(lambda shape: tf.TensorSpec(shape), shapes)
    return _opened(model, specs)


def call(model: keras.Model, structure: Any, inputs: Sequence[tf.Tensor]) -> Any:
    """Calls `model` for inference, with a constant in place of each distributed variable.

    Such a variable can be neither frozen into a graph nor, on a TPU, read outside a step.
    """
    shared = [v for v in model.variables if isinstance(v.value, tf.distribute.DistributedValues)]
    with tf.init_scope():
        constants = [(variable, variable.numpy()) for variable in shared]
    with keras.StatelessScope(constants) if constants else contextlib.nullcontext():
        return model(keras.tree.pack_sequence_as(structure, inputs), training=False)


def trial_inputs(model: keras.Model, specs: Sequence[tf.TensorSpec]) -> Iterator[list[np.ndarray]]:
    """Yields random inputs, in sizes that differ along every open dimension."""
    random = np.random.default_rng(0)
    scaling = input_scaling(model)
    for sizes in _TRIAL_SIZES:
        arrays = []
        for spec in specs:
            shape = [size or sizes[min(axis, 2)] for axis, size in enumerate(spec.shape)]
            if len(shape) > 4:
                shape = [
                    size or min(each, 32) for size, each in zip(spec.shape, shape, strict=True)
                ]
            values = (
                random.random(shape) if spec.dtype.is_floating else random.integers(0, 2, shape)
            )
            if scaling is not None:
                values = scaling["mean"] + random.normal(size=shape) * scaling["std"]
            arrays.append(np.asarray(values).astype(spec.dtype.as_numpy_dtype))
        yield arrays


def _as_spec(tensor: Any) -> tf.TensorSpec:
    is_named = tensor.name and not tensor.name.startswith("keras_tensor")
    return tf.TensorSpec(tensor.shape, tensor.dtype or "float32", tensor.name if is_named else None)


def _opened(model: keras.Model, specs: Any) -> Any:
    """Opens each axis along which a model that declares no inputs also works at another size."""
    flat = keras.tree.flatten(specs)
    for axis in range(max(len(spec.shape) for spec in flat)):
        having = [index for index, spec in enumerate(flat) if len(spec.shape) > axis]
        alone = [[index] for index in having] if axis and len(having) > 1 else []
        for group in [having, *alone]:
            opened, doubled = list(flat), [[size or 32 for size in spec.shape] for spec in flat]
            for index in group:
                doubled[index][axis] *= 2
                shape = flat[index].shape.as_list()
                shape[axis] = None
                opened[index] = tf.TensorSpec(shape, flat[index].dtype, flat[index].name)
            if _accepts(model, specs, opened, doubled):
                flat = opened
                if group is having:
                    break
    return keras.tree.pack_sequence_as(specs, flat)


def _accepts(
    model: keras.Model, structure: Any, specs: list[tf.TensorSpec], shapes: list[list[int]]
) -> bool:
    try:
        outputs = call(model, structure, list(map(tf.ones, shapes, [each.dtype for each in specs])))
        tf.function(lambda inputs: call(model, structure, inputs)).get_concrete_function(specs)
    except (ValueError, TypeError, tf.errors.OpError):
        return False
    # A hard-coded reshape runs at any size, and moves the surplus into the batch.
    batches = {shape[0] for shape in shapes}
    return all(not len(each.shape) or each.shape[0] in batches for each in tf.nest.flatten(outputs))
