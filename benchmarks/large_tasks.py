"""The peak memory of commands on a very large scene of objects, and on very large volumes."""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import nibabel
import numpy as np
import tifffile
from PIL import Image

SCENE, VOLUME, CLASSES = 20_000, (512, 512, 400), 15


def run(work: str, *words: object) -> None:
    """Prints the peak of the command's largest process."""
    start = time.perf_counter()
    process = subprocess.Popen(
        [sys.executable, "-m", "tfrobust", *map(str, words)], stdout=sys.stderr
    )
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{work} has failed")
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9
    print(f"{work}: peak {peak:.2f} GB, {time.perf_counter() - start:.0f} s", flush=True)


def scene(folder: Path) -> None:
    rows, columns = np.indices((250, 250)) % 50
    mask = np.uint8(np.hypot(rows - 25, columns - 25) < 14)
    for number in range(8):
        for name, pixels in ("images", 20 + 200 * mask + number), ("masks", mask):
            (folder / name).mkdir(exist_ok=True)
            Image.fromarray(pixels).save(folder / name / f"{number}.png")
    (folder / "light.toml").write_text('model = "light_unet"\nfilters = 4\ndepth = 2\nsteps = 200')
    options = "--task=objects", f"--config={folder / 'light.toml'}", f"--out={folder / 'run'}"
    run(
        "Training on chips",
        "train",
        f"--images={folder}/images",
        f"--masks={folder}/masks",
        *options,
    )
    pixels = np.tile(20 + 200 * mask, (SCENE // 250,) * 2)
    tifffile.imwrite(folder / "scene.tif", pixels, tile=(512, 512), compression="zlib")
    del pixels
    options = "--out", folder / "out", "--polygons"
    run(
        f"Objects and polygons, {SCENE:,} x {SCENE:,}",
        "predict",
        folder / "run",
        folder / "scene.tif",
        *options,
    )
    print(f"  {len((folder / 'out/objects.csv').read_text().splitlines()) - 1:,} objects")


def volumes(folder: Path) -> None:
    labels = np.zeros(VOLUME, np.uint8)
    for index in range(1, CLASSES):
        labels[30 * index : 30 * index + 28, 100:400, 50:350] = index
    for number in range(3):
        for name, voxels in ("images", labels * np.int16(50) + np.int16(number)), ("masks", labels):
            (folder / "data" / name).mkdir(parents=True, exist_ok=True)
            volume = nibabel.Nifti1Image(voxels, np.diag([0.8, 0.8, 1.5, 1]))
            nibabel.save(volume, folder / "data" / name / f"{number}.nii.gz")
    del labels, voxels, volume
    size, out = "x".join(map(str, VOLUME)), folder / "run"
    run(f"Training on {size}", "train", folder / "data", "--dims=3", "--minutes=0.3", "--out", out)
    run(
        f"Predicting {size}, {CLASSES} classes",
        "predict",
        out,
        folder / "data/images/0.nii.gz",
        "--out",
        folder / "out",
    )


def main() -> None:
    works = {"scene": scene, "volumes": volumes}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=works)
    only = parser.parse_args().only
    for name in [only] if only else works:
        with tempfile.TemporaryDirectory() as folder:
            works[name](Path(folder))


if __name__ == "__main__":
    main()
