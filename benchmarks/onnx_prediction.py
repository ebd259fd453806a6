"""Times prediction through ONNX Runtime against Keras, with the same model and images.

`Model.predict` is what a script calls. Giving Keras one image at a time is faster on a CPU, since
the activations then fit in its caches, so that is timed too.
"""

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


def measure(name: str, images: np.ndarray, rounds: int, **options: object) -> None:
    network = create_model(name, num_classes=11, encoder_weights=None, **options)
    model = with_input_scaling(network, mean=[128] * 3, std=[64] * 3)
    with tempfile.TemporaryDirectory() as folder:
        export_onnx(model, Path(folder, "model.onnx"))
        predictor = Predictor.from_onnx(Path(folder, "model.onnx"))

    def at_once() -> np.ndarray:
        return model.predict(images, verbose=0).argmax(-1)

    def one_by_one() -> np.ndarray:
        return np.stack([model.predict_on_batch(image[None])[0].argmax(-1) for image in images])

    assert np.mean(predictor.predict(images) == at_once()) > 0.9999
    work = f"{len(images)} images of 480x360 through {name} {options.get('encoder', '')}".strip()
    for peer, label in (at_once, "Model.predict"), (one_by_one, "predict_on_batch on each"):
        comparison = compare(lambda: predictor.predict(images), peer, rounds=rounds)
        comparison.report(f"{work}, ONNX against {label}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    rounds = parser.parse_args().rounds
    keras.utils.set_random_seed(0)
    images = np.random.default_rng(0).uniform(0, 255, (8, 360, 480, 3)).astype("float32")
    measure("unet", images, rounds)
    measure("light_unet", images, rounds, encoder="resnet18", depth=4)


if __name__ == "__main__":
    main()
