"""Converts a function through tf2onnx, and mends what that gets wrong for Keras 3."""

from __future__ import annotations

import contextlib
import logging
import os
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx
import tensorflow as tf
import tf2onnx

from tfrobust.segmentation.export.rewrites import drop_added_axes, rewrite
from tfrobust.segmentation.predict.errors import ExportError, first_line

Forward = Callable[..., dict[str, tf.Tensor]]

_LOG = logging.getLogger("tf2onnx")
_CATCH_ERRORS = "TF2ONNX_CATCH_ERRORS"


def convert(forward: Forward, specs: list[tf.TensorSpec], opset: int) -> onnx.ModelProto:
    """Returns `forward` as ONNX, with its outputs named and ordered as it returns them."""
    order: list[str] = []

    @tf.function
    def traced(*inputs: tf.Tensor) -> dict[str, tf.Tensor]:
        outputs = forward(*inputs)
        order[:] = outputs
        return outputs

    try:
        with contextlib.ExitStack() as stack:
            # Traces through inner functions: Keras hides a grouped convolution in a compiled one.
            stack.callback(tf.config.run_functions_eagerly, tf.config.functions_run_eagerly())
            tf.config.run_functions_eagerly(True)
            concrete = traced.get_concrete_function(*specs)
        with contextlib.ExitStack() as stack:
            stack.callback(_LOG.setLevel, _LOG.level)
            _LOG.setLevel(logging.CRITICAL)  # What it cannot convert is named once, below.
            converted = _from_function(traced, specs, opset)
    except Exception as error:  # Tracing runs the model's own code.
        raise ExportError(f"The model cannot be converted to ONNX: {first_line(error)}") from error
    graph = converted.graph
    unknown = {node.op_type for node in graph.node if not onnx.defs.has(node.op_type, node.domain)}
    if unknown:
        raise ExportError(
            f"The model cannot be converted to ONNX, which lacks {', '.join(sorted(unknown))}. "
            "Replace the layers that use these TensorFlow operations."
        )
    # A constant that a layer holds, such as Normalization's mean, comes out as another input.
    constants = {inner.name: outer for outer, inner in concrete.graph.captures}
    for value in [value for value in graph.input if value.name in constants]:
        array = np.asarray(constants[value.name])
        graph.initializer.append(onnx.numpy_helper.from_array(array, value.name))
        graph.input.remove(value)
    graph.output.sort(key=lambda output: order.index(output.name))
    for output in graph.output:
        drop_added_axes(graph, output, concrete.structured_outputs[output.name].shape.rank)
    rewrite(graph)
    return converted


def _from_function(traced: Any, specs: list[tf.TensorSpec], opset: int) -> onnx.ModelProto:
    """tf2onnx copies the graph before each of its optimisers, to go on if one fails.

    That is nearly half of a large model's time, so it is done only after a try without it.
    """
    options = {"opset": opset, "custom_op_handlers": {"Erfc": (_erfc, [])}}
    with contextlib.suppress(Exception), contextlib.ExitStack() as stack:
        if _CATCH_ERRORS not in os.environ:
            os.environ[_CATCH_ERRORS] = "FALSE"
            stack.callback(os.environ.pop, _CATCH_ERRORS)
        return tf2onnx.convert.from_function(traced, specs, **options)[0]
    return tf2onnx.convert.from_function(traced, specs, **options)[0]


def _erfc(graph: Any, node: Any, name: str, _arguments: Any) -> None:
    """Rewrites erfc, which GELU is made of, as 1 - erf."""
    dtype = onnx.helper.tensor_dtype_to_np_dtype(graph.get_dtype(node.input[0]))
    one = graph.make_const(f"{name}/one", np.ones((), dtype))
    erf = graph.make_node("Erf", [node.input[0]])
    node.type = "Sub"
    graph.replace_inputs(node, [one.output[0], erf.output[0]])
