"""Measures the peak memory of predicting one very large image, from its file to its mask."""

from __future__ import annotations

import argparse
import multiprocessing
import resource
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

from tfrobust.segmentation.data import ImageFormat, LabelScheme
from tfrobust.serving import predict_folder, read_bundle, write_bundle

CLASSES = 11


def prepare(folder: Path, name: str, side: int) -> None:
    """Writes a bundle and an RGB image of smooth blobs."""
    from tfrobust.models import create_model, with_input_scaling

    network = create_model(name, num_classes=CLASSES)
    write_bundle(
        folder / "bundle.zip",
        with_input_scaling(network, mean=[128] * 3, std=[64] * 3),
        labels=LabelScheme(names=tuple(map(str, range(CLASSES))), labels=tuple(range(CLASSES))),
        image_format=ImageFormat(channels=3, dtype="uint8"),
        config="",
    )
    blobs = np.random.default_rng(0).integers(0, 256, (100, 100, 3), dtype=np.uint8)
    image = Image.fromarray(blobs).resize((side, side), Image.Resampling.BILINEAR)
    image.save(folder / "scene.png", compress_level=1)


def predict(folder: Path, runtime: str, work: str) -> None:
    start = time.perf_counter()
    bundle = read_bundle(folder)
    result = predict_folder(
        bundle.predictor(runtime),
        folder / "scene.png",
        folder / runtime,
        labels=bundle.labels,
        image_format=bundle.image_format,
    )
    assert result.written
    unit = 1 if sys.platform == "darwin" else 1024
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e9
    print(f"{work}, {runtime}: peak {peak:.2f} GB, {time.perf_counter() - start:.0f} s", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--side", type=int, default=10_000)
    parser.add_argument("--model", default="unet")
    options = parser.parse_args()
    work = f"{options.side:,} x {options.side:,} RGB through {options.model}, {CLASSES} classes"
    with tempfile.TemporaryDirectory() as name:
        jobs = [(prepare, (Path(name), options.model, options.side))]
        jobs += [(predict, (Path(name), runtime, work)) for runtime in ("onnx", "keras")]
        for function, arguments in jobs:
            process = multiprocessing.get_context("spawn").Process(target=function, args=arguments)
            process.start()
            process.join()
            if process.exitcode:
                sys.exit(process.exitcode)


if __name__ == "__main__":
    main()
