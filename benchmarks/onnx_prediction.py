"""Times prediction through ONNX Runtime against Keras, with the same model and images."""

from __future__ import annotations

import argparse
import tempfile
from pathlib import Path

import keras
import numpy as np

from benchmarks.timing import compare
from tfrobust import create_model, export_onnx
from tfrobust.models import with_input_scaling
from tfrobust.serving import Predictor


def measure(name: str, encoder: str | None, images: np.ndarray, rounds: int) -> None:
    network = create_model(name, num_classes=11, encoder=encoder, encoder_weights=None)
    model = with_input_scaling(network, mean=[128] * 3, std=[64] * 3)
    with tempfile.TemporaryDirectory() as folder:
        export_onnx(model, Path(folder, "model.onnx"))
        predictor = Predictor.from_onnx(Path(folder, "model.onnx"))

    def with_keras() -> np.ndarray:
        return np.stack([model.predict_on_batch(image[None])[0].argmax(-1) for image in images])

    assert np.mean(predictor.predict(images) == with_keras()) > 0.9999
    comparison = compare(lambda: predictor.predict(images), with_keras, rounds=rounds)
    label = f"{name} on {encoder}" if encoder else name
    comparison.report(f"{len(images)} images of 480x360 through {label}, ONNX against Keras")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    rounds = parser.parse_args().rounds
    keras.utils.set_random_seed(0)
    images = np.random.default_rng(0).uniform(0, 255, (8, 360, 480, 3)).astype("float32")
    for name, encoder in ("unet", None), ("light_unet", None), ("light_unet", "resnet18"):
        measure(name, encoder, images, rounds)


if __name__ == "__main__":
    main()
