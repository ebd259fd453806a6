"""The plan's two pretrained encoders on each kind of image, at once and on one core each."""

from __future__ import annotations

import argparse
import concurrent.futures
import csv
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.timing import real_data

SETS = ("camvid", "dubai", "kvasir", "chest", "nuclei")
# With a scale of its own, even the default one, a run is never planned for the frozen encoder.
SIDES = {"dinov2_small": 'encoder = "dinov2_small"', "resnet18": "scale = [0.8, 1.25]"}


def fewer(data: Path, count: int, scratch: Path) -> Path:
    """Writes a split list that keeps `count` training samples, and up to 20 to validate on."""
    from tfrobust.segmentation.data import discover, survey_dataset

    survey, path = survey_dataset(discover(data)), scratch / "splits.csv"
    with path.open("w", newline="") as file:
        csv.writer(file).writerow(["name", "split"])
        for split, most in ("train", count), ("val", 20):
            names = [each.pair.name for each in survey.split(split)]
            kept = names[:: max(len(names) // most, 1)][:most]
            csv.writer(file).writerows((name, split) for name in kept)
    return path


def score(core: int, settings: str, run: Path, *options: object) -> float:
    (config := run.with_suffix(".toml")).write_text(settings)
    command = ["taskset", "-c", core, sys.executable, "-m", "tfrobust", "train", *options]
    with run.with_suffix(".log").open("w") as log:
        words = map(str, [*command, "--config", config, "--out", run])
        subprocess.run(list(words), check=True, stdout=log, stderr=log)
    return float(json.loads((run / "metrics.json").read_text())["mean_iou"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sets", nargs="*", default=SETS, metavar="SET")
    parser.add_argument("--samples", type=int, help="Train on only so many.")
    parser.add_argument("--minutes", default="3")
    parser.add_argument("--keep", type=Path, help="A folder to keep the runs in.")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, concurrent.futures.ThreadPoolExecutor() as pool:
        for name in given.sets:
            (folder := Path(given.keep or scratch, f"{name}-{given.samples}")).mkdir(parents=True)
            options = [data := real_data(name), "--minutes", given.minutes]
            options += ["--splits", fewer(data, given.samples, folder)] if given.samples else []
            runs = {
                side: pool.submit(score, core, SIDES[side], folder / side, *options)
                for core, side in zip(sorted(os.sched_getaffinity(0)), SIDES, strict=False)
            }
            scores = ", ".join(f"{side} {run.result():.3f}" for side, run in runs.items())
            print(f"{name}, {given.samples or 'all'} samples: {scores}", flush=True)


if __name__ == "__main__":
    main()
