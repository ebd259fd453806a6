"""Counts the node cases of ONNX's own `BackendTest` that each runtime passes.

Exits with 1 unless the default runtime passes 95% of them, and all that ONNX Runtime's own
backend passes.
"""

from __future__ import annotations

import functools
import sys
import types
import unittest
import warnings
from typing import Any

import onnx.backend.test
import onnxruntime
import onnxruntime.backend

from tfrobust import onnx_backend


def with_runtime(runtime: str) -> Any:
    """Returns the backend with its runtime chosen."""
    return types.SimpleNamespace(
        prepare=functools.partial(onnx_backend.prepare, runtime=runtime),
        supports_device=functools.partial(onnx_backend.supports_device, runtime=runtime),
    )


def node_cases(backend: Any, *, shapes_only: bool = False) -> dict[str, bool]:
    """Returns whether each node case passes on the CPU. A case that is skipped does not."""
    runner = _ShapeTest if shapes_only else onnx.backend.test.BackendTest
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cases = runner(backend, __name__).test_cases["OnnxBackendNodeModelTest"]
        passed = {}
        for name in unittest.defaultTestLoader.getTestCaseNames(cases):
            if name.endswith("_cpu"):
                result = cases(name).run(unittest.TestResult())
                passed[name] = result.wasSuccessful() and not result.skipped
    return passed


class _ShapeTest(onnx.backend.test.BackendTest):
    @classmethod
    def assert_similar_outputs(cls, ref_outputs, outputs, *_args, **_options) -> None:
        for wanted, got in zip(ref_outputs, outputs, strict=True):
            assert (wanted.shape, wanted.dtype) == (got.shape, got.dtype)


def main() -> None:
    onnxruntime.set_default_logger_severity(4)
    print(f"onnx {onnx.__version__}, onnxruntime {onnxruntime.__version__}")
    results = {"onnxruntime.backend": node_cases(onnxruntime.backend)}
    for runtime in ("auto", "onnxruntime", "reference", "shapes"):
        results[runtime] = node_cases(with_runtime(runtime), shapes_only=runtime == "shapes")
    for name, passed in results.items():
        count = sum(passed.values())
        print(f"{name}: {count:,} of {len(passed):,} ({count / len(passed):.1%})")
    ours = results["auto"]
    lost = [name for name, good in results["onnxruntime.backend"].items() if good > ours[name]]
    print(f"passed by onnxruntime.backend and not by auto: {', '.join(lost) or 'none'}")
    print(f"failed by auto: {', '.join(name for name, good in ours.items() if not good) or 'none'}")
    sys.exit(int(bool(lost) or sum(ours.values()) < 0.95 * len(ours)))


if __name__ == "__main__":
    main()
