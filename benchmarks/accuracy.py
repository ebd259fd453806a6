"""What `tfrobust train` scores with no flag but the task, `--minutes` and `--seed`."""

from __future__ import annotations

import argparse
import csv
import dataclasses
import json
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.timing import real_data
from tfrobust import LearnerConfig


@dataclasses.dataclass(frozen=True)
class Row:
    """One command. A target is named by a score, or by a class and one of its scores."""

    data: str
    minutes: int
    targets: dict[str, float]
    options: tuple[str, ...] = ()


ROWS = {
    "camvid": Row("camvid", 10, {"mean_iou": 0.77}),
    "nuclei": Row("nuclei", 2, {"foreground iou": 0.78}),
    "u2os": Row("u2os", 3, {"object_f1": 0.89, "count_error": 0.08}, ("--task", "objects")),
    "chest": Row("chest", 5, {"mean_iou": 0.85}, ("--task", "multilabel")),
    "hippocampus": Row("hippocampus", 10, {"mean_dice": 0.885}, ("--dims", "3")),
}
# These are too small for a target. Their rows show what the plan makes of each kind of data.
SMALL_SETS = "bbbc039 buildings coco dubai idrid kvasir labelme objects palettes voc yolo"
ROWS |= {name: Row(name, 1, {}) for name in SMALL_SETS.split()}


def measure(row: Row, seed: int, run: Path) -> str:
    """Runs the command, and returns its scores beside their targets."""
    options = ["--out", run, "--minutes", row.minutes, "--seed", seed, *row.options]
    command = [sys.executable, "-m", "tfrobust", "train", real_data(row.data), *options]
    subprocess.run(list(map(str, command)), check=True, stdout=sys.stderr)
    metrics = json.loads((run / "metrics.json").read_text())
    scores = {"mean_iou": metrics["mean_iou"], **metrics.get("cases", {})}
    if objects := metrics.get("objects"):
        scores |= {"object_f1": objects["f1"], "count_error": abs(objects["count_error"])}
    for each in metrics["classes"]:
        scores |= {f"{each['name']} {score}": each[score] for score in ("iou", "f1")}
    with (run / "history.csv").open() as history:
        *_, last = csv.DictReader(history)
    results = (f"{name} {scores[name]:.3f} (target {aim})" for name, aim in row.targets.items())
    config = LearnerConfig.from_toml(run / "config.toml")
    plan = f"{config.model} on {config.encoder}, resize {config.resize}"
    overall = f"mean IoU {scores['mean_iou']:.3f} on {metrics['samples']} samples"
    return f"{plan}: {', '.join([overall, *results])}, in {int(last['step']):,} steps"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"Of {', '.join(ROWS)}.")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1])
    parser.add_argument("--keep", help="A new folder to keep the runs in.")
    options = parser.parse_args()
    if unknown := set(options.rows) - set(ROWS):
        parser.error(f"there is no row {min(unknown)}")
    with tempfile.TemporaryDirectory() as scratch:
        for name in options.rows or ROWS:
            for seed in options.seeds:
                run = Path(options.keep or scratch, f"{name}-{seed}")
                print(f"{name}, seed {seed}: {measure(ROWS[name], seed, run)}", flush=True)


if __name__ == "__main__":
    main()
