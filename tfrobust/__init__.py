"""Fault-tolerant training for Keras and TensorFlow.

Names are imported on first use, so that `import tfrobust` does not load TensorFlow.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from tfrobust.faults.inspectors import INSPECTORS

__version__ = "0.3.0"

INSPECTORS.append(lambda: importlib.import_module("tfrobust.segmentation.data.inspector"))

if TYPE_CHECKING:
    from tfrobust import onnx_backend
    from tfrobust.audit import audit_dataset
    from tfrobust.core.guards import guarded_map
    from tfrobust.core.training import SampleResult, evaluate_robust, fit_robust, predict_robust
    from tfrobust.faults import Fault, FaultLog, FaultPolicy, TooManyFaults, UsageError
    from tfrobust.segmentation.export.export import export_onnx
    from tfrobust.segmentation.inputs import segmentation_dataset
    from tfrobust.segmentation.learner import Learner, LearnerConfig
    from tfrobust.segmentation.networks import create_model, list_models
    from tfrobust.segmentation.predict.loading import load_model

_PACKAGES = {
    "audit": ["audit_dataset"],
    "faults": ["Fault", "FaultLog", "FaultPolicy", "TooManyFaults", "UsageError"],
    "core.guards": ["guarded_map"],
    "segmentation.inputs": ["segmentation_dataset"],
    "segmentation.learner": ["Learner", "LearnerConfig"],
    "models": ["create_model", "list_models"],
    "serving": ["export_onnx", "load_model"],
    "core.training": ["SampleResult", "evaluate_robust", "fit_robust", "predict_robust"],
}

__all__ = [
    "Fault",
    "FaultLog",
    "FaultPolicy",
    "Learner",
    "LearnerConfig",
    "SampleResult",
    "TooManyFaults",
    "UsageError",
    "audit_dataset",
    "create_model",
    "evaluate_robust",
    "export_onnx",
    "fit_robust",
    "guarded_map",
    "list_models",
    "load_model",
    "onnx_backend",
    "predict_robust",
    "segmentation_dataset",
]


def __getattr__(name: str) -> Any:
    if name == "onnx_backend":
        return importlib.import_module("tfrobust.onnx_backend")
    for package, names in _PACKAGES.items():
        if name in names:
            return getattr(importlib.import_module(f"tfrobust.{package}"), name)
    raise AttributeError(f"module 'tfrobust' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
