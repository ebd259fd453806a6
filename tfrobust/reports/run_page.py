"""`report.html`: one page about a run."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from tfrobust.faults import Fault, remedy_for
from tfrobust.reports import plots
from tfrobust.reports.examples import Colours, Example
from tfrobust.reports.pages import data_uri, render

_MOST_FAULTS = 200


@dataclasses.dataclass(frozen=True, kw_only=True)
class RunFacts:
    """What the page shows.

    Attributes:
        name: The run's folder.
        config: The text of `config.toml`.
        lines: The layout, labels and splits of the data, in words.
        colours: The colour of each class.
        metrics: The document of `metrics.json`.
        rows: The lines of `history.csv`.
        points: The step, loss and learning rate, a few steps apart.
        faults: The log.
        restarts: The step and the cause of each restart by the supervisor.
        resumes: The steps from which training went on, after any kind of stop.
        samples: Augmented training samples.
        ranked: The best and the worst predictions, best first.
    """

    name: str
    config: str
    lines: Sequence[str]
    colours: Colours
    metrics: Mapping[str, Any]
    rows: Sequence[Mapping[str, float]]
    points: Sequence[Sequence[float]]
    faults: Sequence[Fault]
    restarts: Sequence[tuple[int, str]]
    resumes: Sequence[int]
    samples: Sequence[Example]
    ranked: Sequence[Example]


def run_page(facts: RunFacts) -> str:
    """Returns a page that needs no other file."""
    names = [each["name"] for each in facts.metrics["classes"]]
    by_code = collections.defaultdict(list)
    for fault in sorted(facts.faults, key=lambda fault: fault.severity):
        by_code[fault.code, fault.severity].append(fault)

    def shown(examples: Sequence[Example]) -> list[tuple[Example, str]]:
        return [(each, data_uri(each.strip(facts.colours))) for each in examples]

    half = (len(facts.ranked) + 1) // 2
    context = {
        "facts": facts,
        "scored": [facts.metrics, *filter(None, [facts.metrics.get("test")])],
        "errors": sum(fault.severity == "error" for fault in facts.faults),
        "curves": _curves(facts).data_uri(),
        "confusion": plots.confusion_figure(facts.metrics["confusion_matrix"], names).data_uri(),
        "samples": shown(facts.samples),
        "predictions": {
            "Best": shown(facts.ranked[:half]),
            "Worst": shown(facts.ranked[half:][::-1]),
        },
        "groups": [(*key, remedy_for(key[0]), faults) for key, faults in by_code.items()],
        "most_faults": _MOST_FAULTS,
    }
    return render("run.html", context)


def _curves(facts: RunFacts) -> plots.NotebookFigure:
    def by_epoch(column: str) -> plots.Curve:
        rows = [row for row in facts.rows if column in row]
        return [row["step"] for row in rows], [row[column] for row in rows]

    def by_step(position: int, column: str) -> plots.Curve:
        if len(facts.points) <= len(facts.rows):
            return by_epoch(column)
        return [point[0] for point in facts.points], [point[position] for point in facts.points]

    ends = {int(row["epoch"]): row["step"] for row in facts.rows}
    last = max(ends.values(), default=0)
    faults = [
        ends.get(f.epoch, last) if f.stage == "validation" else _start(ends, f) + (f.step or 0)
        for f in facts.faults
        if f.severity == "error" and f.epoch is not None
    ]
    panels = {
        "Loss": {"training": by_step(1, "loss"), "validation": by_epoch("val_loss")},
        "Mean IoU": {"training": by_epoch("mean_iou"), "validation": by_epoch("val_mean_iou")},
        "Learning rate": {"rate": by_step(2, "learning_rate")},
    }
    restarts = [step for step in facts.resumes if step < last]
    return plots.curves_figure(panels, {"fault": faults, "restart": restarts})


def _start(ends: Mapping[int, float], fault: Fault) -> float:
    return ends.get((fault.epoch or 0) - 1, 0)
