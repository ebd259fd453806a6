"""The three things that can run an ONNX model."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import onnx
import onnxruntime

Engine = Callable[[Mapping[str, Any]], list[Any]]

_FATAL_ONLY = 4
_CUDA = "CUDAExecutionProvider"


def has_cuda() -> bool:
    """Returns whether this build of ONNX Runtime can use an NVIDIA GPU."""
    return _CUDA in onnxruntime.get_available_providers()


def onnxruntime_engine(model: onnx.ModelProto, device: str = "CPU") -> Engine:
    """Runs `model` in ONNX Runtime, on `CPU`, `CUDA` or `CUDA:1`."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level = _FATAL_ONLY  # Errors are raised, and need not be printed too.
    options.enable_mem_pattern = False  # It takes a second block of memory for each input size.
    kind, _, index = device.partition(":")
    providers: list[Any] = [(_CUDA, {"device_id": int(index or 0)})] if kind == "CUDA" else []
    session = onnxruntime.InferenceSession(
        model.SerializeToString(), options, providers=[*providers, "CPUExecutionProvider"]
    )
    session.disable_fallback()
    types = [_element_type(output) for output in model.graph.output]

    def run(feeds: Mapping[str, Any]) -> list[Any]:
        return [_viewed(*pair) for pair in zip(session.run(None, dict(feeds)), types, strict=True)]

    return run


def reference_engine(model: onnx.ModelProto) -> Engine:
    """Runs `model` in ONNX's reference evaluator, which is complete and slow."""
    from onnx.reference import ReferenceEvaluator

    evaluator = ReferenceEvaluator(model)
    return lambda feeds: list(evaluator.run(None, dict(feeds)))


def shape_engine(model: onnx.ModelProto) -> Engine:
    """Computes nothing: each output is zeros, of the shape and type that inference gives it."""

    def run(feeds: Mapping[str, Any]) -> list[Any]:
        bound = onnx.ModelProto()
        bound.CopyFrom(model)
        for value in bound.graph.input:
            if value.name in feeds and value.type.HasField("tensor_type"):
                shape = np.shape(feeds[value.name])
                kind = value.type.tensor_type.elem_type
                value.type.CopyFrom(onnx.helper.make_tensor_type_proto(kind, shape))
        inferred = onnx.shape_inference.infer_shapes(
            bound, check_type=True, strict_mode=True, data_prop=True
        )
        return [_zeros(output) for output in inferred.graph.output]

    return run


@functools.cache
def onnxruntime_has_opset(domain: str, version: int) -> bool:
    """Returns whether ONNX Runtime loads a model that imports this operator set."""
    x, y = (onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [1]) for name in "xy")
    graph = onnx.helper.make_graph(
        [onnx.helper.make_node("Identity", ["x"], ["y"])], "probe", [x], [y]
    )
    opsets = {"": 13, domain: version}
    imports = [onnx.helper.make_opsetid(*pair) for pair in opsets.items()]
    try:
        onnxruntime_engine(onnx.helper.make_model(graph, opset_imports=imports, ir_version=8))
    except Exception:  # ONNX Runtime's errors share no base class.
        return False
    return True


def dimensions(value: onnx.ValueInfoProto) -> tuple[int | None, ...] | None:
    """Returns a tensor's shape, with `None` for an open dimension or for an unknown rank."""
    tensor = value.type.tensor_type
    if not tensor.HasField("shape"):
        return None
    return tuple(
        each.dim_value if each.HasField("dim_value") else None for each in tensor.shape.dim
    )


def _element_type(value: onnx.ValueInfoProto) -> np.dtype | None:
    kind = value.type.tensor_type.elem_type
    return onnx.helper.tensor_dtype_to_np_dtype(kind) if kind else None


def _viewed(output: Any, dtype: np.dtype | None) -> Any:
    """Restores a float8 output, which ONNX Runtime returns as its bytes."""
    is_bytes = isinstance(output, np.ndarray) and output.dtype == np.uint8
    return output.view(dtype) if is_bytes and dtype is not None and dtype.itemsize == 1 else output


def _zeros(value: onnx.ValueInfoProto) -> np.ndarray:
    shape, dtype = dimensions(value), _element_type(value)
    if shape is None or None in shape or dtype is None:
        raise NotImplementedError(f"Shape inference alone cannot tell the shape of {value.name!r}.")
    return np.zeros([size or 0 for size in shape], dtype)
