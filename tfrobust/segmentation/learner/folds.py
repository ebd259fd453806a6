"""Cross-validation: trains every fold, pools their scores, and averages their models."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from tfrobust.core.storage import output_file, write_json
from tfrobust.core.training.history import RobustHistory
from tfrobust.faults import Accountant, UsageError, say
from tfrobust.segmentation.learner import run_folder
from tfrobust.segmentation.learner.cases import CaseScorer
from tfrobust.segmentation.learner.config import LearnerConfig
from tfrobust.segmentation.learner.data import Data
from tfrobust.segmentation.learner.data_location import without_places
from tfrobust.segmentation.learner.job import Job
from tfrobust.segmentation.learner.planning.plan import SURVEYED_KEYS, VOLUME_KEYS
from tfrobust.segmentation.learner.sample_scoring import Reviewing
from tfrobust.segmentation.networks.ensemble import ensemble
from tfrobust.segmentation.networks.preparation import network_of
from tfrobust.segmentation.predict.bundle import write_bundle
from tfrobust.segmentation.predict.predictor import Predictor
from tfrobust.segmentation.scores.cases import CaseScore, cases_table, mean_and_spread, summary_of
from tfrobust.segmentation.scores.pixels import PixelScorer


class FoldResult(NamedTuple):
    """The validation of one fold."""

    metrics: dict[str, Any]
    scorer: PixelScorer
    cases: Sequence[CaseScore]


def fold_folders(run: str | None, count: int) -> list[str]:
    """Returns the run folder of each fold."""
    if run is None:
        raise UsageError(
            "Every sample of this data has trained some fold of the bundle. Name the run folder, "
            "which scores each by the fold that did not see it, or other data."
        )
    return [f"{run.rstrip('/')}/{run_folder.FOLD}{number}" for number in range(1, count + 1)]


def cross_validate(
    config: LearnerConfig,
    train: Callable[[LearnerConfig, float], tuple[Job, RobustHistory]],
    began: float,
) -> tuple[RobustHistory, dict[str, Any]]:
    """Trains or resumes each fold, and returns the last one's history and the pooled metrics.

    The first fold gets its share of any budget. The others follow its plan, for as many steps.
    """
    count, results, networks = config.folds, [], []
    run_folder.check_folds(config)
    own = config.replace(minutes=config.minutes / count) if config.minutes else config
    for number, folder in enumerate(fold_folders(config.out, count), 1):
        say(f"Fold {number} of {count}")
        job, history = train(own.replace(fold=f"{number}/{count}", out=folder), began)
        assert job.cases is not None
        results.append(FoldResult(job.metrics | {"steps": job.steps}, job.scorer, job.cases.rows))
        networks.append(network_of(job.model))
        if number == 1:
            planned = job.config.model_dump(
                include={*SURVEYED_KEYS, *VOLUME_KEYS}, exclude_unset=True
            )
            own = config.replace(**planned, steps=job.steps)
            profile, task, preparation = job.data.profile, job.data.task, job.predictor.preparation
        began = time.time()
        del job  # It holds the caches.
    metrics, rows = pooled(results)
    settings, data = without_places(own.replace(minutes=config.minutes) if config.minutes else own)
    with output_file(f"{config.out}/{run_folder.METRICS}") as scratch:
        write_json(scratch, metrics)
    for name, content in (
        (run_folder.CASES, cases_table(rows, last_column="fold")),
        (run_folder.CONFIG, run_folder.config_text(config).encode()),
    ):
        with output_file(f"{config.out}/{name}") as scratch:
            scratch.write_bytes(content)
    write_bundle(
        f"{config.out}/{run_folder.BUNDLE}",
        preparation.around(ensemble(networks, task.activation)),
        labels=profile.scheme,
        image_format=profile.image_format,
        config=run_folder.config_text(settings),
        preparation=preparation,
        data=data,
        metrics=metrics,
    )
    return history, metrics


def validate_folds(
    folds: Iterable[tuple[Predictor, Data]], accountant: Accountant
) -> tuple[dict[str, Any], Any, Any]:
    """Scores each sample by the fold that did not see it. Returns metrics, samples and cases."""
    results, reviewed = [], []
    for predictor, data in folds:
        reviewing, cases = Reviewing(predictor, data), CaseScorer(data.task)
        metrics = reviewing.score("val", accountant, (), cases)
        results.append(FoldResult(metrics, reviewing.scorer, cases.rows))
        reviewed += reviewing.reviewer.review().rows
    metrics, rows = pooled(results)
    return metrics, sorted(reviewed, key=lambda row: -row.suspicion), rows


def pooled(results: Sequence[FoldResult]) -> tuple[dict[str, Any], list[CaseScore]]:
    """Returns the metrics of all folds' cases together, with each fold's own, and the cases."""
    first, *others = (each.scorer for each in results)
    for other in others:
        first.merge(other)
    rows = [row._replace(split=str(n)) for n, each in enumerate(results, 1) for row in each.cases]
    folds = []
    for metrics, _, _ in results:
        scores = {"mean_iou": metrics["mean_iou"]}
        scores |= {key: metrics["cases"][key] for key in ("mean_dice", "mean_hd95")}
        scores |= {"object_f1": metrics["objects"]["f1"]} if "objects" in metrics else {}
        folds.append(scores | {key: metrics[key] for key in ("samples", "steps") if key in metrics})
    spread = {key: mean_and_spread(each[key] for each in folds) for key in scores}
    return {
        **first.to_metrics(dropped=sum(each.metrics["dropped"] for each in results)),
        "split": "val",
        "cases": summary_of(rows),
        "folds": folds,
        "over_folds": {key: {"mean": mean, "std": std} for key, (mean, std) in spread.items()},
    }, rows
