"""Plants wrong masks, trains on them, and ranks the masks by suspicion and by cleanlab's score.

python -m benchmarks.wrong_masks [camvid|nuclei] [--kinds K] [--seed N] [--minutes M] [--keep DIR]
"""

from __future__ import annotations

import argparse
import collections
import csv
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from cleanlab.segmentation.rank import get_label_quality_scores
from PIL import Image

from benchmarks.planting import KINDS, plant
from benchmarks.timing import real_data
from tfrobust.segmentation.data import discover, read_pair, survey_dataset
from tfrobust.segmentation.reports.wrong_masks import SUSPECT
from tfrobust.serving import read_bundle

# How many masks are spoiled, how many of the first ranks are looked at, and the minutes to train.
SETS = {"camvid": (40, 50, 10.0), "nuclei": (5, 6, 2.0)}


def spoil(
    source: Path, data: Path, count: int, seed: int, kinds: tuple[str, ...]
) -> dict[str, str]:
    """Copies a data set, and returns the kind of fault in each training mask that it spoils."""
    shutil.copytree(source, data, copy_function=shutil.copyfile)
    survey = survey_dataset(discover(data))
    paths = [each.pair.mask for each in survey.split("train")]
    masks = [np.asarray(Image.open(path)) for path in paths]
    planted = plant(masks, list(survey.scheme.labels), count, seed, kinds)
    for position, (_, mask) in planted.items():
        Image.fromarray(mask).save(paths[position])
    return {paths[position]: kind for position, (kind, _) in planted.items()}


def run_command(*words: object) -> None:
    subprocess.run([sys.executable, "-m", "tfrobust", *map(str, words)], check=True)


def read_rows(path: Path) -> list[dict[str, str]]:
    return list(csv.DictReader(path.read_text().splitlines()))


def cleanlab_scores(data: Path, run: Path) -> dict[str, float]:
    """Returns one less the softmin quality of each training mask, over its labelled pixels."""
    bundle = read_bundle(run)
    predictor, scores = bundle.predictor("onnx"), {}
    for each in survey_dataset(discover(data), scheme=bundle.labels).split("train"):
        sample = read_pair(each.pair, bundle.labels, bundle.image_format)
        labelled = sample.mask != bundle.labels.ignore_index
        chances = predictor.predict(sample.image, probabilities=True)[labelled].T
        quality, _ = get_label_quality_scores(
            sample.mask[labelled][None, None], chances[None, :, None], verbose=False
        )
        scores[each.pair.mask] = 1 - float(quality[0])
    return scores


def report(name: str, scores: dict[str, float], planted: dict[str, str], first: int) -> None:
    """Prints the AUROC, and how many planted masks of each kind are among the first ranks."""
    wrong = np.array([scores[path] for path in planted])[:, None]
    right = np.array([score for path, score in scores.items() if path not in planted])
    auroc = np.mean((wrong > right) + (wrong == right) / 2)
    top = sorted(scores, key=scores.__getitem__, reverse=True)[:first]
    found = collections.Counter(planted[path] for path in top if path in planted)
    totals = collections.Counter(planted.values())
    kinds = ", ".join(f"{kind} {found[kind]}/{totals[kind]}" for kind in sorted(totals))
    print(f"{name}: AUROC {auroc:.3f}, {found.total()} of {len(planted)} in {first}: {kinds}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", nargs="?", default="camvid", choices=SETS)
    parser.add_argument("--kinds", default="untuned", choices=KINDS)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--minutes", type=float)
    parser.add_argument("--keep", type=Path, help="A new folder, to keep the data and the run in.")
    options = parser.parse_args()
    count, first, minutes = SETS[options.name]
    with tempfile.TemporaryDirectory() as scratch:
        data, run = ((options.keep or Path(scratch)).absolute() / name for name in ("data", "run"))
        planted = spoil(real_data(options.name), data, count, options.seed, KINDS[options.kinds])
        words = [
            data,
            "--out",
            run,
            "--minutes",
            options.minutes or minutes,
            "--seed",
            options.seed,
        ]
        run_command("train", *words)
        seconds = time.time() - (run / "bundle.zip").stat().st_mtime
        scored = len(read_rows(run / "samples.csv"))
        print(f"Scoring {scored} samples and writing the report took {seconds:.0f} s")
        run_command("evaluate", run, "--samples", run.with_name("all.csv"))
        rows = read_rows(run.with_name("all.csv"))
        ours = {row["mask"]: float(row["suspicion"]) for row in rows if row["split"] == "train"}
        report("suspicion", ours, planted, first)
        flagged = {path for path, suspicion in ours.items() if suspicion >= SUSPECT}
        print(
            f"  {len(flagged)} reach {SUSPECT}, of which {len(flagged & {*planted})} were planted"
        )
        report("cleanlab", cleanlab_scores(data, run), planted, first)


if __name__ == "__main__":
    main()
