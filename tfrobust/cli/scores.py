"""Prints the findings and the table of scores."""

from __future__ import annotations

import textwrap
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from tfrobust.faults import counted, printable

if TYPE_CHECKING:
    from tfrobust.segmentation.reports.findings import Finding

_WIDTH = 100
_OF_FOLDS = {"mean_iou": "IoU", "mean_dice": "Dice", "mean_hd95": "HD95", "object_f1": "Object F1"}
_COLUMNS = {"iou": "IoU", "precision": "Precision", "recall": "Recall", "f1": "F1"}


def print_findings(findings: Sequence[Finding]) -> None:
    """Writes a paragraph for each finding to standard output."""
    wrapper = textwrap.TextWrapper(
        _WIDTH, "  ", "  ", break_long_words=False, break_on_hyphens=False
    )
    for finding in findings:
        print(printable(finding.title))
        for text in finding.evidence, f"Next: {finding.advice}":
            print(wrapper.fill(printable(text)))
        print()


def print_scores(metrics: Mapping[str, Any]) -> None:
    """Writes the split that was scored, and a line for each class, to standard output."""
    split = {"all": "all of the data"}.get(metrics["split"], f"the {metrics['split']} split")
    names = [printable(each["name"]) for each in metrics["classes"]]
    width = max(len("Pixel accuracy"), *map(len, names))

    def line(name: str, *cells: str) -> None:
        print(f"{name:<{width}}" + "".join(f"{cell:>11}" for cell in cells))

    samples = counted(metrics["samples"], "sample")
    print(f"Scores on {split}: {samples}, {metrics['dropped']:,} dropped")
    line("Class", *_COLUMNS.values())
    for name, scores in zip(names, metrics["classes"], strict=True):
        line(name, *(_fraction(scores[key]) for key in _COLUMNS))
    line("Mean", _fraction(metrics["mean_iou"]))
    line("Pixel accuracy", _fraction(metrics["pixel_accuracy"]))
    if objects := metrics.get("objects"):
        error = "" if objects["count_error"] is None else f" ({objects['count_error']:+.1%})"
        print("\nObjects: {predicted:,} predicted, {labelled:,} labelled".format(**objects) + error)
        print(f"F1 over IoU 0.5 to 0.9: {_fraction(objects['f1'])}")
        print(
            ", ".join(f"{key} {objects[key]:,}" for key in ("merges", "splits", "missed", "extra"))
        )
    if cases := metrics.get("cases"):
        print(f"\nFor each of {counted(cases['count'], 'case')}, with HD95 in {cases['unit']}")
        line("Class", "Dice", "SD", "HD95", "SD")
        for each in cases["classes"]:
            keys = "dice", "dice_std", "hd95", "hd95_std"
            line(printable(each["name"]), *(_fraction(each[key]) for key in keys))
        line("Mean", _fraction(cases["mean_dice"]), "", _fraction(cases["mean_hd95"]))
    if spread := metrics.get("over_folds"):
        print("\nEach fold, on the samples that it was not trained on")
        line("Fold", *(_OF_FOLDS[key] for key in spread))
        for number, fold in enumerate(metrics["folds"], 1):
            line(str(number), *(_fraction(fold[key]) for key in spread))
        for name, key in ("Mean", "mean"), ("SD", "std"):
            line(name, *(_fraction(each[key]) for each in spread.values()))


def _fraction(value: float | None) -> str:
    return "-" if value is None else f"{value:.3f}"
