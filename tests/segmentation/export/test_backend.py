import numpy as np
import onnx
import onnx.parser
import onnxruntime.backend
import pytest

from benchmarks.backend_counts import node_cases
from tfrobust import UsageError, onnx_backend

X = np.float32([[-1, 2, 3]])


def model_of(body="y = Relu(x)", kind="float", opset=17):
    graph = f"g ({kind}[n, 3] x) => ({kind}[n, 3] y) {{ {body} }}"
    return onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": {opset}]> {graph}')


@pytest.mark.slow
def test_the_node_cases_of_onnx():
    ours, theirs = node_cases(onnx_backend), node_cases(onnxruntime.backend)
    assert any(theirs.values())
    assert [name for name, passed in theirs.items() if passed and not ours[name]] == []
    assert sum(ours.values()) >= 0.95 * len(ours)


@pytest.mark.parametrize("runtime", ["auto", "onnxruntime", "reference", "shapes"])
def test_each_runtime_runs_models_and_nodes(runtime):
    wanted = np.zeros_like(X) if runtime == "shapes" else np.maximum(X, 0)
    for inputs in X, [X], {"x": X}:
        outputs = onnx_backend.run_model(model_of(), inputs, runtime=runtime)
        np.testing.assert_array_equal(outputs["y"], wanted, strict=True)
    node = onnx.helper.make_node("Clip", ["x", "low", ""], ["y"])
    [output] = onnx_backend.run_node(node, [X, np.float32(0)], runtime=runtime)
    np.testing.assert_array_equal(output, wanted, strict=True)
    assert onnx_backend.is_opset_supported(model_of(), runtime=runtime) == (True, "")


def test_the_reference_takes_over_only_when_allowed():
    model, inputs = model_of("y = Sinh(x)", "double"), X.astype("float64")
    prepared = onnx_backend.prepare(model)
    np.testing.assert_allclose(prepared.run(inputs)[0], np.sinh(inputs))
    assert prepared.runtime == "reference"
    assert onnx_backend.is_compatible(model)
    assert not onnx_backend.is_compatible(model, runtime="onnxruntime")


def test_a_bad_input_does_not_end_the_use_of_onnxruntime():
    prepared = onnx_backend.prepare(model_of("i = Constant<value_ints = [1]>() y = Gather(x, i)"))
    with pytest.raises(Exception, match="out of data bounds"):
        prepared.run(X)
    assert prepared.runtime == "onnxruntime"


@pytest.mark.parametrize("inputs", [X[0], X.astype("d"), X[:, :2], [X, X], {"z": X}])
def test_inputs_that_do_not_fit_are_refused(inputs):
    with pytest.raises(UsageError, match="input"):
        onnx_backend.run_model(model_of(), inputs)


def test_what_is_not_supported():
    assert onnx_backend.supports_device("CPU") and not onnx_backend.supports_device("TPU")
    assert not onnx_backend.is_compatible(model_of("y = Unheard(x)"))
    supported, reason = onnx_backend.is_opset_supported(model_of(opset=999))
    assert not supported and "999" in reason
    with pytest.raises(UsageError, match="Choose from auto"):
        onnx_backend.prepare(model_of(), runtime="ort")
    with pytest.raises(UsageError, match="device"):
        onnx_backend.prepare(model_of(), "CUDA", runtime="reference")
