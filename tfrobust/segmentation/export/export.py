"""Exports a Keras model to ONNX, and proves that the file computes the same."""

from __future__ import annotations

import contextlib
import itertools
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np
import onnx
import tensorflow as tf

from tfrobust.core.storage import output_file
from tfrobust.faults import UsageError
from tfrobust.segmentation.export import outer_steps, signature
from tfrobust.segmentation.export.axes import name_axes
from tfrobust.segmentation.export.backend import Backend
from tfrobust.segmentation.export.conversion import Forward, convert
from tfrobust.segmentation.networks.precision import in_float32
from tfrobust.segmentation.networks.preparation import network_of
from tfrobust.segmentation.predict.errors import ExportError, first_line


def export_onnx(
    model: keras.Model,
    path: str | os.PathLike[str],
    *,
    input_signature: Any = None,
    class_names: Sequence[str] | None = None,
    metadata: Mapping[str, str] | None = None,
    opset: int = 17,
    tolerance: float = 1e-4,
) -> None:
    """Writes `model` as ONNX, once ONNX Runtime has reproduced its outputs at two sizes.

    ```python
    export_onnx(model, "model.onnx", class_names=["background", "nucleus"])
    ```

    Axes that the model leaves open stay open, with names such as `batch` and `height`. Mixed
    precision is exported as float32, and the outputs are compared in full float32 on any device.

    Args:
        model: A functional, Sequential or subclassed Keras model.
        path: The file or URL to write. It is left as it was unless the export succeeds.
        input_signature: A `tf.TensorSpec` or `keras.Input` for each input, nested as the model
            takes them. Needed only to fix a size, or where a subclassed model has never been
            called or takes something other than floats.
        class_names: Stored in the metadata as `class_names`, a JSON list.
        metadata: More entries for the metadata.
        opset: The version of ONNX's operators.
        tolerance: The greatest difference from Keras, as a share of an output's largest value.

    Raises:
        UsageError: If the model cannot be converted, or the result differs from it.
    """
    if Path(path).is_dir():
        raise UsageError(f"{path} is a folder. Name the file to write, such as model.onnx.")
    with in_float32(model), _without_tensor_float():
        nested = signature.input_signature(model, input_signature)
        specs = _named(nested)
        forward = _forward(model, nested)
        entries = dict(metadata or {})
        if input_signature is None and network_of(model) is not model:
            converted = _converted_in_parts(model, specs[0], opset)
            entries[outer_steps.METADATA_KEY] = json.dumps(model.layers[1].settings)
        else:
            converted = convert(forward, specs, opset)
        if class_names is not None:
            entries["class_names"] = json.dumps(list(class_names))
        onnx.helper.set_model_props(converted, entries)
        trials = keras_trials(model, forward, specs)
        shapes = [([x.shape for x in xs], [y.shape for y in ys.values()]) for xs, ys in trials]
        name_axes(converted.graph, shapes)
        _verify(converted, trials, tolerance)
    with output_file(path) as scratch:
        scratch.write_bytes(converted.SerializeToString())


def _converted_in_parts(model: keras.Model, image: tf.TensorSpec, opset: int) -> onnx.ModelProto:
    """Converts a run's network apart from the steps around it, so that they can be taken off."""
    _, prepare, network, restore = model.layers
    prepared = tf.TensorSpec(image.shape, name=outer_steps.NETWORK_INPUT)
    logits = tf.TensorSpec(network.output.shape, name=outer_steps.NETWORK_OUTPUT)
    converted = convert(
        lambda images: {logits.name: signature.call(network, prepared, [images])}, [prepared], opset
    )
    before = convert(lambda images: {prepared.name: prepare(images)}, [image], opset)
    after = convert(lambda *inputs: {restore.name: restore(*inputs)}, [logits, image], opset)
    outer_steps.join(converted.graph, before.graph, after.graph)
    return converted


@contextlib.contextmanager
def _without_tensor_float() -> Iterator[None]:
    """Turns off TensorFloat-32, in which a GPU since Ampere multiplies with errors near 1e-3."""
    was_enabled = tf.config.experimental.tensor_float_32_execution_enabled()
    tf.config.experimental.enable_tensor_float_32_execution(False)
    try:
        yield
    finally:
        tf.config.experimental.enable_tensor_float_32_execution(was_enabled)


def _named(nested: Any) -> list[tf.TensorSpec]:
    flat = keras.tree.flatten(nested)
    names = _names(nested, [spec.name for spec in flat], "input")
    return [
        tf.TensorSpec(spec.shape, spec.dtype, name) for spec, name in zip(flat, names, strict=True)
    ]


def _names(nested: Any, own: Sequence[str | None], noun: str) -> list[str]:
    """Names tensors by their keys in a dict, else by their own names, else by their positions."""
    count = len(keras.tree.flatten(nested))
    if isinstance(nested, Mapping) and len(nested) == count:
        return [str(key) for key in keras.tree.flatten({key: key for key in nested})]
    names = [name for name in own if name]
    if len(set(names)) == count:
        return names
    return [noun] if count == 1 else [f"{noun}_{index}" for index in range(count)]


def _forward(model: keras.Model, nested: Any) -> Forward:
    def forward(*inputs: tf.Tensor) -> dict[str, tf.Tensor]:
        outputs = signature.call(model, nested, inputs)
        own = model.output_names if isinstance(model, keras.Function) else []
        taken = {spec.name for spec in _named(nested)}
        names = [
            f"{name}_out" if name in taken else name for name in _names(outputs, own, "output")
        ]
        return dict(zip(names, keras.tree.flatten(outputs), strict=True))

    return forward


def keras_trials(
    model: keras.Model, forward: Forward, specs: list[tf.TensorSpec]
) -> list[tuple[list[np.ndarray], dict[str, np.ndarray]]]:
    """Returns inputs at the first two sizes that the model accepts, each with Keras's outputs."""
    refusals: list[Exception] = []

    def accepted() -> Iterator[tuple[list[np.ndarray], dict[str, np.ndarray]]]:
        for inputs in signature.trial_inputs(model, specs):
            try:
                outputs = _reference_outputs(forward, inputs)
            except (ValueError, tf.errors.OpError) as error:
                refusals.append(error)
            else:
                yield inputs, {name: np.asarray(value) for name, value in outputs.items()}

    trials = list(itertools.islice(accepted(), 2))
    if len(trials) < 2:
        raise ExportError(
            f"The export cannot be verified, since the model refuses the sizes that were tried "
            f"({first_line(refusals[-1])}). Pass an input_signature with sizes that it accepts."
        )
    return trials


def _reference_outputs(forward: Forward, inputs: list[np.ndarray]) -> dict[str, tf.Tensor]:
    """Prefers the CPU, since cuDNN's fastest convolutions are coarser than float32 too."""
    try:
        with tf.device("CPU:0"):
            return forward(*map(tf.constant, inputs))
    except tf.errors.OpError:  # The CPU lacks some kernels, such as those for channels first.
        return forward(*map(tf.constant, inputs))


def _verify(
    converted: onnx.ModelProto,
    trials: list[tuple[list[np.ndarray], dict[str, np.ndarray]]],
    tolerance: float,
) -> None:
    try:
        onnx.checker.check_model(converted, full_check=True)
        prepared = Backend.prepare(converted, runtime="onnxruntime")
        results = [prepared.run(inputs) for inputs, _ in trials]
    except Exception as error:  # The checker and ONNX Runtime have errors of their own.
        raise ExportError(
            f"The converted model does not run, so nothing was written: {first_line(error)}"
        ) from error
    for (inputs, expected), result in zip(trials, results, strict=True):
        for (name, wanted), got in zip(expected.items(), result, strict=True):
            if problem := difference(wanted, got, tolerance):
                sizes = ", ".join(str(each.shape) for each in inputs)
                raise ExportError(
                    f"The converted model fails verification, so nothing was written: "
                    f"for inputs of {sizes}, the output {name!r} {problem}."
                )


def difference(wanted: np.ndarray, got: np.ndarray, tolerance: float) -> str | None:
    """Returns how an output differs from Keras's, if it does by more than `tolerance`."""
    if wanted.shape != got.shape:
        return f"has the shape {got.shape}, and {wanted.shape} in Keras"
    if wanted.dtype.kind != "f":
        return None if np.array_equal(wanted, got) else "differs from Keras's"
    if np.isnan(wanted).any():
        return "is NaN in Keras. Check the model's weights"
    largest = np.abs(wanted[np.isfinite(wanted)]).max(initial=0.01)
    differing = wanted != got
    error = np.abs(wanted[differing] - got[differing]).max(initial=0)
    if error <= tolerance * largest:
        return None
    return f"differs from Keras's by {error:.2g}, and the limit is {tolerance * largest:.2g}"
