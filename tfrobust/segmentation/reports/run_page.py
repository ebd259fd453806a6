"""`report.html`: one page about a run."""

from __future__ import annotations

import collections
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from tfrobust.faults import Fault, remedy_for
from tfrobust.segmentation.data.images.display import IGNORED_COLOUR
from tfrobust.segmentation.reports import plots
from tfrobust.segmentation.reports.examples import OBJECT_LEGEND, Example, error_legend
from tfrobust.segmentation.reports.findings import Finding
from tfrobust.segmentation.reports.pages import data_uri, render
from tfrobust.segmentation.reports.review import Shown
from tfrobust.segmentation.reports.run_facts import RunFacts
from tfrobust.segmentation.reports.wrong_masks import SUSPECT

_OPEN_FAULTS = 8
_MOST_FAULTS = 200
_CLASS_ROWS = 24
_CLASSES_IN_A_LEGEND = 12
_CLASSES_IN_THE_MATRIX = 16
_CONFUSIONS = 6


def run_page(facts: RunFacts, findings: Sequence[Finding]) -> str:
    """Returns a page that needs no other file."""
    by_code = collections.defaultdict(list)
    for fault in sorted(facts.faults, key=lambda fault: fault.severity):
        by_code[fault.code, fault.severity].append(fault)
    review = facts.review
    has_suspects = any(row.suspicion >= SUSPECT for row, _ in review.suspects)
    context = {
        "facts": facts,
        "findings": findings,
        "scored": [
            _table(each, facts) for each in (facts.metrics, facts.metrics.get("test")) if each
        ],
        "class_rows": _CLASS_ROWS,
        "errors": sum(fault.severity == "error" for fault in facts.faults),
        "curves": dict(_curves(facts)),
        **_confusion(facts),
        "suspect": SUSPECT,
        "suspects": [_card(each, facts) for each in review.suspects if has_suspects],
        "has_not_learned": any(each.code in ("one_class", "not_learned") for each in findings),
        "cases": [
            (case, [_panels(view, facts) for view in case.views]) for case in facts.worst_cases
        ],
        "worst": [_card(each, facts) for each in review.worst if not facts.worst_cases],
        "best": [_card(each, facts) for each in review.best],
        "error_legend": OBJECT_LEGEND if "objects" in facts.metrics else error_legend(facts.names),
        "samples": [(each, data_uri(each.strip(facts.overlay_colours))) for each in facts.samples],
        "groups": [(*key, remedy_for(key[0]), faults) for key, faults in by_code.items()],
        "open_faults": _OPEN_FAULTS,
        "most_faults": _MOST_FAULTS,
    }
    return render("run.html", context)


def _table(metrics: Mapping[str, Any], facts: RunFacts) -> tuple[Any, list[Any], list[str]]:
    """Returns the metrics, the classes that have scores with their colours, and the other names.

    Where some classes must be folded away, the largest come first.
    """
    classes = metrics["classes"]  # Those of `multilabel` lack the first, which is the background.
    sizes, colours = (
        np.sum(metrics["confusion_matrix"], axis=1)[-len(classes) :],
        facts.overlay_colours[-len(classes) :],
    )
    present = [index for index, each in enumerate(classes) if each["iou"] is not None]
    if len(present) > _CLASS_ROWS:
        present.sort(key=lambda index: -sizes[index])
    absent = [each["name"] for each in classes if each["iou"] is None]
    return metrics, [(classes[index], colours[index]) for index in present], absent


def _card(shown: Shown, facts: RunFacts) -> dict[str, Any]:
    """Returns the panels of a sample, and a legend of its own classes."""
    row, example = shown
    names, colours = facts.names, facts.overlay_colours
    classes = [*dict.fromkeys([*(row.dispute or ()), *example.classes_shown(len(names))])]
    legend = [
        (names[index], colours[index] if any(colours[index]) else None)
        for index in classes[:_CLASSES_IN_A_LEGEND]
    ]
    if (example.mask >= len(names)).any():
        legend.append(("ignored", IGNORED_COLOUR))
    return {
        "row": row,
        "panels": _panels(example, facts),
        "legend": legend,
        "more": len(classes[_CLASSES_IN_A_LEGEND:]),
    }


def _panels(example: Example, facts: RunFacts) -> dict[str, str]:
    return {title: data_uri(p) for title, p in example.overlays(facts.overlay_colours).items()}


def _confusion(facts: RunFacts) -> dict[str, Any]:
    """Returns the matrix of the largest classes, and the mistakes that have the most pixels."""
    matrix, names = np.array(facts.metrics["confusion_matrix"]), facts.names
    labelled = matrix.sum(axis=1)
    shares = matrix / np.maximum(labelled, 1)[:, None]
    sizes = labelled + matrix.sum(axis=0)
    largest = np.sort(np.argsort(-sizes, kind="stable")[:_CLASSES_IN_THE_MATRIX])
    largest = largest[sizes[largest] > 0] if sizes.any() else largest
    figure = plots.confusion_figure(shares[np.ix_(largest, largest)], [names[n] for n in largest])
    mistakes = matrix * (1 - np.eye(len(names), dtype=int))
    cells = (divmod(cell, len(names)) for cell in np.argsort(-mistakes, axis=None)[:_CONFUSIONS])
    return {
        "matrix": figure.data_uri(),
        "matrix_classes": len(largest),
        "confusions": [(names[a], names[b], shares[a, b]) for a, b in cells if mistakes[a, b]],
    }


def _curves(facts: RunFacts) -> Iterator[tuple[str, str]]:
    def by_epoch(column: str) -> plots.Curve:
        rows = [row for row in facts.rows if column in row]
        return [row["step"] for row in rows], [row[column] for row in rows]

    def by_step(position: int) -> plots.Curve:
        return [point[0] for point in facts.points], [point[position] for point in facts.points]

    ends = {int(row["epoch"]): row["step"] for row in facts.rows}
    last = max(ends.values(), default=0)
    timed = [fault for fault in facts.faults if fault.epoch is not None]
    marks: dict[str, Sequence[float]] = {
        "fault": [_step_of(fault, ends) for fault in timed if fault.severity == "error"],
        "restart": [step for step in facts.resumes if step < last],
        "rewind": [_step_of(fault, ends) for fault in timed if fault.code == "diverged"],
    }
    trained = "training, with borders as a class" if "objects" in facts.metrics else "training"
    panels = {
        "Loss": {"training": by_step(1), "validation": by_epoch("val_loss")},
        "Mean IoU": {trained: by_epoch("mean_iou"), "validation": by_epoch("val_mean_iou")},
        "Learning rate": {"rate": by_step(2)},
    }
    for title, curves in panels.items():
        shown = marks if title == "Loss" else {}
        yield title, plots.curves_figure(title, curves, shown, last).data_uri()


def _step_of(fault: Fault, ends: Mapping[int, float]) -> float:
    """Returns the place of a fault on the curve, where the first step is 1."""
    epoch = fault.epoch or 0
    if fault.stage == "validation":
        return ends.get(epoch, max(ends.values(), default=0))
    return ends.get(epoch - 1, 0) + (fault.step or 0) + 1
