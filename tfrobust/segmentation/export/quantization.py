"""Turns the network of an ONNX file to int8, with ONNX Runtime's own tools."""

from __future__ import annotations

import contextlib
import logging
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnxruntime import quantization

from tfrobust.segmentation.export import outer_steps

_QUANTIZED = ["Conv", "Add", "Relu", "MaxPool"]


class _Images(quantization.CalibrationDataReader):
    def __init__(self, name: str, images: Sequence[np.ndarray]) -> None:
        self._feeds = iter([{name: each[None].astype(np.float32)} for each in images])

    def get_next(self) -> dict[str, np.ndarray] | None:
        return next(self._feeds, None)


def to_int8(content: bytes, calibration: Sequence[np.ndarray]) -> bytes:
    """Returns the model with int8 convolutions. `calibration` holds inputs of its network.

    A transformer's values vary too widely for fixed ranges, so it finds its own as it runs.
    """
    whole = onnx.load_from_string(content)
    network, _ = outer_steps.split(whole)
    with tempfile.TemporaryDirectory(prefix="tfrobust-") as folder, contextlib.ExitStack() as stack:
        stack.callback(logging.disable, logging.root.manager.disable)
        logging.disable(logging.WARNING)  # It advises on every call.
        path, options = Path(folder, "model.onnx"), onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
        options.optimized_model_filepath = str(path)  # This folds normalisation into the kernels.
        onnxruntime.InferenceSession(network.SerializeToString(), options, ["CPUExecutionProvider"])
        # Weights of 7 bits, since the sums of 8 overflow on processors without VNNI.
        settings = {"per_channel": True, "reduce_range": True}
        quantization.quantize_static(
            path,
            path,
            _Images(network.graph.input[0].name, calibration),
            activation_type=quantization.QuantType.QUInt8,
            nodes_to_quantize=_convolutional_nodes(onnx.load(path).graph),
            **settings,
        )
        if any(node.op_type == "Softmax" for node in network.graph.node):
            quantization.quantize_dynamic(path, path, ["MatMul"], **settings)
        quantized = onnx.load(path)
    if network is not whole:
        outer_steps.rejoin(quantized.graph, whole.graph)
    onnx.helper.set_model_props(quantized, {each.key: each.value for each in whole.metadata_props})
    return bytes(quantized.SerializeToString())


def _convolutional_nodes(graph: onnx.GraphProto) -> list[str]:
    """Returns the convolutions, and what directly follows them."""
    chosen, reached = [], set[str]()
    for node in graph.node:
        if node.op_type == "Conv" or (
            node.op_type in _QUANTIZED and reached.intersection(node.input)
        ):
            chosen.append(node)
            reached.update(node.output)
    return [node.name for node in chosen]
