"""`onnx.backend.base.Backend` over a choice of runtimes."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import onnx.backend.base

from tfrobust.faults import UsageError
from tfrobust.segmentation.export import engines

RUNTIMES = ("auto", "onnxruntime", "reference", "shapes")

Model = onnx.ModelProto | bytes | str | os.PathLike[str]


class PreparedModel(onnx.backend.base.BackendRep):
    """A model that is ready to run many times.

    Attributes:
        runtime: The runtime in use. Under `auto`, it changes when the reference takes over.
    """

    def __init__(self, model: onnx.ModelProto, device: str, runtime: str) -> None:
        self._graph = model.graph
        self._model = model
        self._may_fall_back = runtime == "auto"
        self.runtime = "onnxruntime" if self._may_fall_back else runtime
        if runtime == "shapes":
            self._engine = engines.shape_engine(model)
        elif runtime == "reference":
            self._engine = engines.reference_engine(model)
        else:
            try:
                self._engine = engines.onnxruntime_engine(model, device)
            except Exception:  # ONNX Runtime's errors share no base class.
                if not self._may_fall_back:
                    raise
                self._fall_back(engines.reference_engine(model))

    def run(self, inputs: Any, **_ignored: Any) -> tuple[Any, ...]:
        """Returns the outputs, by position and by name, of an array or a list or dict of them."""
        feeds = self._feeds(inputs)
        try:
            outputs = self._engine(feeds)
        except Exception as error:
            if not self._may_fall_back:
                raise
            try:
                reference = engines.reference_engine(self._model)
                outputs = reference(feeds)
            except Exception:  # Both refuse, so the inputs are at fault and not the runtime.
                raise error from None
            self._fall_back(reference)
        names = [output.name for output in self._graph.output]
        return onnx.backend.base.namedtupledict("Outputs", names)(*outputs)

    def _fall_back(self, reference: engines.Engine) -> None:
        self._engine = reference
        self._may_fall_back = False
        self.runtime = "reference"

    def _feeds(self, inputs: Any) -> dict[str, Any]:
        """Names and checks the inputs, which the reference evaluator would take on trust."""
        declared = {value.name: value for value in self._graph.input}
        defaults = {tensor.name for tensor in self._graph.initializer}
        required = [name for name in declared if name not in defaults]
        if not isinstance(inputs, Mapping):
            values = list(inputs) if isinstance(inputs, list | tuple) else [inputs]
            names = required if len(values) == len(required) else list(declared)
            if len(values) != len(names):
                raise UsageError(f"The model takes the inputs {required}, and got {len(values)}.")
            inputs = dict(zip(names, values, strict=True))
        if not set(required) <= set(inputs) <= set(declared):
            raise UsageError(f"The model takes the inputs {required}, and got {list(inputs)}.")
        return {name: _checked(value, declared[name]) for name, value in inputs.items()}


class Backend(onnx.backend.base.Backend):
    """Runs ONNX models. Every method takes `runtime`, one of:

    - `auto`: ONNX Runtime, and the reference evaluator for what that cannot run.
    - `onnxruntime` or `reference`: that one alone.
    - `shapes`: shape inference alone. The outputs are zeros of the right shape and type.

    Other keywords are accepted and ignored, as ONNX's interface asks.
    """

    @classmethod
    def prepare(
        cls, model: Model, device: str = "CPU", *, runtime: str = "auto", **_ignored: Any
    ) -> PreparedModel:
        """Checks and loads a model, given as a `ModelProto`, its bytes or its path."""
        if not cls.supports_device(device, runtime=runtime):
            raise UsageError(f"The runtime {runtime} cannot use the device {device}. Use CPU.")
        proto = as_proto(model)
        onnx.checker.check_model(proto)
        return PreparedModel(proto, device, runtime)

    @classmethod
    def run_model(
        cls,
        model: Model,
        inputs: Any,
        device: str = "CPU",
        *,
        runtime: str = "auto",
        **_ignored: Any,
    ) -> tuple[Any, ...]:
        """Prepares `model` and runs it once."""
        return cls.prepare(model, device, runtime=runtime).run(inputs)

    @classmethod
    def run_node(  # type: ignore[override]
        cls,
        node: onnx.NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Sequence[tuple[np.dtype, tuple[int, ...]]] | None = None,
        *,
        runtime: str = "auto",
        opset_version: int | None = None,
        **_ignored: Any,
    ) -> tuple[Any, ...]:
        """Runs one operator, by default in the newest version that the runtime has."""
        if not cls.supports_device(device, runtime=runtime):
            raise UsageError(f"The runtime {runtime} cannot use the device {device}. Use CPU.")
        names = [name for name in node.input if name]
        if not isinstance(inputs, Mapping):
            values = list(inputs) if isinstance(inputs, list | tuple) else [inputs]
            if len(values) != len(names):
                raise UsageError(f"The node takes the inputs {names}, and got {len(values)}.")
            inputs = dict(zip(names, values, strict=True))
        outputs = [onnx.ValueInfoProto(name=name) for name in node.output if name]
        for output, (dtype, shape) in zip(outputs, outputs_info or (), strict=False):
            output.type.CopyFrom(_tensor_type(dtype, shape))
        described = [_describe(name, value) for name, value in inputs.items()]
        graph = onnx.helper.make_graph([node], node.op_type, described, outputs)
        opsets = [onnx.helper.make_opsetid(node.domain, opset_version or _opset(node, runtime))]
        oldest = onnx.helper.find_min_ir_version_for(opsets, ignore_unknown=True)
        model = onnx.helper.make_model(graph, opset_imports=opsets, ir_version=max(oldest, 4))
        model = onnx.shape_inference.infer_shapes(model, check_type=True, strict_mode=True)
        return PreparedModel(model, device, runtime).run(inputs)

    @classmethod
    def supports_device(cls, device: str, *, runtime: str = "auto") -> bool:
        """Returns whether `CPU`, `CUDA` or `CUDA:1` can be used."""
        _check_runtime(runtime)
        kind = device.partition(":")[0]
        on_gpu = runtime in ("auto", "onnxruntime") and engines.has_cuda()
        return kind == "CPU" or (kind == "CUDA" and on_gpu)

    @classmethod
    def is_compatible(
        cls, model: Model, device: str = "CPU", *, runtime: str = "auto", **_ignored: Any
    ) -> bool:
        """Returns whether `prepare` would succeed."""
        _check_runtime(runtime)
        try:
            cls.prepare(model, device, runtime=runtime)
        except Exception:  # The checker and each runtime have errors of their own.
            return False
        return True

    @classmethod
    def is_opset_supported(cls, model: Model, *, runtime: str = "auto") -> tuple[bool, str]:
        """Returns whether the runtime has every operator set that `model` imports, or why not."""
        _check_runtime(runtime)
        known = onnx.defs.C.schema_version_map()
        for opset in as_proto(model).opset_import:
            domain = "" if opset.domain == "ai.onnx" else opset.domain
            if domain not in known:
                continue
            if opset.version > known[domain][1] or (
                runtime == "onnxruntime"
                and not engines.onnxruntime_has_opset(domain, opset.version)
            ):
                return False, f"{runtime} lacks opset {opset.version} of {domain or 'ai.onnx'}."
        return True, ""


def _check_runtime(runtime: str) -> None:
    if runtime not in RUNTIMES:
        raise UsageError(f"There is no runtime {runtime!r}. Choose from {', '.join(RUNTIMES)}.")


def as_proto(model: Model) -> onnx.ModelProto:
    """Returns a model that is given as a `ModelProto`, its bytes or its path."""
    if isinstance(model, onnx.ModelProto):
        return model
    return onnx.load_from_string(model) if isinstance(model, bytes) else onnx.load(model)


def _checked(value: Any, declared: onnx.ValueInfoProto) -> Any:
    if isinstance(value, onnx.TensorProto):
        value = onnx.numpy_helper.to_array(value)
    if not declared.type.HasField("tensor_type"):
        return value
    kind = declared.type.tensor_type.elem_type
    dtype = onnx.helper.tensor_dtype_to_np_dtype(kind)
    is_typed = isinstance(value, np.ndarray | np.generic) and dtype.kind != "O"
    array = np.asarray(value, None if is_typed else dtype)
    shape = engines.dimensions(declared)
    fits = shape is None or (
        len(shape) == array.ndim
        and all(size in (None, given) for size, given in zip(shape, array.shape, strict=True))
    )
    # Releases of onnx differ in how they hold the types that NumPy lacks, which start at bfloat16.
    if not fits or (array.dtype != dtype and kind < onnx.TensorProto.BFLOAT16):
        raise UsageError(
            f"The input {declared.name!r} must be {dtype} of shape {shape}, "
            f"and is {array.dtype} of shape {array.shape}."
        )
    return array


def _tensor_type(dtype: np.dtype, shape: Sequence[int] | None) -> onnx.TypeProto:
    return onnx.helper.make_tensor_type_proto(
        onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape
    )


def _describe(name: str, value: Any) -> onnx.ValueInfoProto:
    if isinstance(value, list) and value and isinstance(value[0], np.ndarray):
        kind = onnx.helper.make_sequence_type_proto(_tensor_type(value[0].dtype, None))
    else:
        kind = _tensor_type(np.asarray(value).dtype, np.shape(value))
    return onnx.helper.make_value_info(name, kind)


def _opset(node: onnx.NodeProto, runtime: str) -> int:
    if not onnx.defs.has(node.op_type, node.domain):
        return 1
    newest = onnx.defs.C.schema_version_map()[node.domain][1]
    if runtime != "onnxruntime":
        return newest
    versions = range(newest, 0, -1)
    return next(each for each in versions if engines.onnxruntime_has_opset(node.domain, each))
