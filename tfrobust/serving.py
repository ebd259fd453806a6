"""Prediction, scores, ONNX export and bundles. TensorFlow loads only to export or to run Keras."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from tfrobust.segmentation.predict.bundle import Bundle, read_bundle, write_bundle
from tfrobust.segmentation.predict.errors import ExportError
from tfrobust.segmentation.predict.folder import FolderPrediction, predict_folder
from tfrobust.segmentation.predict.keras_file import save_model
from tfrobust.segmentation.predict.loading import load_model
from tfrobust.segmentation.predict.predictor import Predictor
from tfrobust.segmentation.scores.pixels import ConfusionMatrix

if TYPE_CHECKING:
    from tfrobust.segmentation.export.export import export_onnx

__all__ = [
    "Bundle",
    "ConfusionMatrix",
    "ExportError",
    "FolderPrediction",
    "Predictor",
    "export_onnx",
    "load_model",
    "predict_folder",
    "read_bundle",
    "save_model",
    "write_bundle",
]


def __getattr__(name: str) -> Any:
    if name != "export_onnx":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from tfrobust.segmentation.export.export import export_onnx

    return export_onnx
