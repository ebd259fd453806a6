"""Runs that were never trained: masks of blocks, and logits that follow a given truth."""

import numpy as np

from tfrobust.faults import SampleId
from tfrobust.segmentation.data import LabelScheme
from tfrobust.segmentation.reports.examples import Example
from tfrobust.segmentation.reports.review import Reviewer
from tfrobust.segmentation.reports.run_facts import RunFacts
from tfrobust.segmentation.reports.wrong_masks import Disputes
from tfrobust.serving import ConfusionMatrix

NAMES = ("Road", "Car", "Sign")


def scene(number):
    """Returns a road with two cars and a small sign."""
    random, mask = np.random.default_rng(number), np.zeros((64, 64), np.uint8)
    for label, side in (1, 20), (1, 14), (2, 8):
        top, left = random.integers(64 - side, size=2)
        mask[top : top + side, left : left + side] = label
    return mask


def run_of(samples=None, *, names=NAMES, splits=("train",) * 30 + ("val",) * 12, **changes):
    """Returns the facts of a healthy run. `samples(number, split, parts)` may change a sample."""
    reviewer, matrix = Reviewer(len(names), "val"), ConfusionMatrix(names, ignore_index=255)
    for number, split in enumerate(splits):
        random = np.random.default_rng(number)
        image = random.integers(255, size=(64, 64, 3), dtype=np.uint8)
        parts = {"image": image, "mask": scene(number), "seen": np.roll(scene(number), 1, 0)}
        if samples is not None:
            samples(number, split, parts)
        margin = parts.pop("margin", 4)
        image, mask, seen = parts.values()
        logits = margin * np.eye(len(names))[seen] + random.random((*seen.shape, len(names)))
        disputes = Disputes(mask, len(names))
        disputes.add(slice(0, len(mask)), slice(0, mask.shape[1]), logits)
        own = matrix if split == "val" else ConfusionMatrix(names, ignore_index=255)
        own.add(mask, seen)
        sample = SampleId(f"/{split}/{number}.png", None, (f"/masks/{number}.png",))
        example = Example.of(sample.path, image, mask, seen)
        reviewer.add(sample, split, image, example, own.latest, disputes)
    scheme = LabelScheme(names=names, labels=tuple(range(len(names))))
    facts = {
        "name": "run",
        "config": "",
        "measured_in": "minutes",
        "lines": [],
        "names": list(names),
        "colours": scheme.colours,
        "tints": scheme.tints,
        "class_pixels": [9000, 900, 100, *[0] * (len(names) - 3)],
        "usable": len(splits),
        "metrics": {**matrix.to_metrics(), "split": "val", "best_epoch": 5},
        "rows": history(0.5, 0.7, 0.8, 0.85, 0.855, 0.86),
        "points": [[step, 1 / step, 0.01] for step in range(1, 61)],
        "faults": [],
        "restarts": [],
        "resumes": [],
        "samples": [],
        "review": reviewer.review(),
        "coverage": "all",
    }
    return RunFacts(**facts | changes)


def history(*scores, skipped=0):
    rows = [{"epoch": n, "step": 10 * (n + 1), "loss": 1 / (n + 1)} for n in range(len(scores))]
    return [
        {**row, "val_mean_iou": score, "skipped_steps": skipped}
        for row, score in zip(rows, scores, strict=True)
    ]
