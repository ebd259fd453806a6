"""One start of a run: trains in its folder, then writes the results."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import tempfile
from pathlib import Path
from typing import Any

import keras
from keras.optimizers import LossScaleOptimizer
from keras.optimizers.schedules import LearningRateSchedule

from tfrobust.core.guards import guarded_batches
from tfrobust.core.storage import write_bytes, write_json
from tfrobust.core.supervisor import read_restarts
from tfrobust.core.training import RobustHistory
from tfrobust.core.training.distribute.cluster import Cluster
from tfrobust.core.training.distribute.replicas import Replicas
from tfrobust.core.training.run import batches_of, train
from tfrobust.faults import Accountant, FaultLog, counted, say
from tfrobust.segmentation.inputs import WindowSource
from tfrobust.segmentation.learner import assembly, optimizers, run_folder
from tfrobust.segmentation.learner.callbacks.best_model import BestModel
from tfrobust.segmentation.learner.callbacks.history_writer import HistoryWriter
from tfrobust.segmentation.learner.callbacks.progress_bar import ProgressBar
from tfrobust.segmentation.learner.callbacks.schedule import RunClock, Schedule
from tfrobust.segmentation.learner.config import LearnerConfig
from tfrobust.segmentation.learner.data import Data
from tfrobust.segmentation.learner.origin import without_places
from tfrobust.segmentation.learner.own_parts import OwnParts
from tfrobust.segmentation.learner.reviewing import Reviewing, time_to_review
from tfrobust.segmentation.learner.run_folder import RunFolder
from tfrobust.segmentation.learner.samples import training_examples
from tfrobust.segmentation.learner.scoring import Loss, TiledScoring, accountant_without_limits
from tfrobust.segmentation.networks import MeanIoU
from tfrobust.segmentation.networks.precision import call_in_mixed_precision
from tfrobust.segmentation.networks.preparation import network_of
from tfrobust.segmentation.predict.bundle import write_bundle
from tfrobust.segmentation.predict.keras_file import save_model
from tfrobust.segmentation.predict.predictor import Predictor
from tfrobust.segmentation.reports.findings import Finding, findings_of
from tfrobust.segmentation.reports.run_facts import RunFacts
from tfrobust.segmentation.reports.run_page import run_page
from tfrobust.segmentation.scores.samples import samples_table


@dataclasses.dataclass(kw_only=True)
class Job:
    """Every worker of a cluster runs this. Only the chief has a `folder`."""

    config: LearnerConfig
    own: OwnParts
    model: keras.Model
    is_trained: bool
    predictor: Predictor
    data: Data
    cluster: Cluster
    folder: RunFolder | None
    accountant: Accountant
    dtype: str
    findings: list[Finding] = dataclasses.field(default_factory=list, init=False)

    def run(self) -> tuple[RobustHistory, dict[str, Any]]:
        """Returns the history and the final metrics, and leaves `model` with its best weights."""
        config, data = self.config, self.data
        loss = self.own.loss_for(self.model) or assembly.build_loss(config, data)
        if self.own.model is not None:  # Better to learn now that it cannot be saved.
            with tempfile.TemporaryDirectory(prefix="tfrobust-") as scratch:
                save_model(self.model, Path(scratch, run_folder.MODEL))
        source = None
        if "train" not in data.datasets:
            source = assembly.build_source(config, data, self.model, self.own.augment)
        history = self._fit(loss, source)
        if self._best_model.best_weights:
            self.model.set_weights(self._best_model.best_weights)
        return history, self._finish(source)

    def _fit(self, loss: Loss, source: WindowSource | None) -> RobustHistory:
        config, data = self.config, self.data
        if source is None:
            batches = data.datasets["train"]
            steps = max(int(batches.cardinality()), 0) or None
        else:
            batches = guarded_batches(source, config.batch_size, fault_log=FaultLog(echo=False))
            steps = math.ceil(len(source) / config.batch_size)
            self._announce(source, steps)
        self._clock = clock = RunClock(config, self.cluster, steps)
        trainer, schedules = self._compiled(loss, clock)
        by_clock = clock.budget and not self.own.callbacks  # Theirs may watch every epoch's scores.
        scoring = self._scoring("val", loss) if data.has("val") else None
        self._best_model = BestModel(
            model=self.model,
            scoring=scoring,
            data=data,
            clock=clock,
            every=config.validate_every or (None if by_clock else 1),
            pixels=None if source is None else math.prod(source.recipe.window),
            folder=self.folder,
        )
        self._history = HistoryWriter(
            clock=clock,
            best_model=self._best_model,
            colours=data.profile.scheme.colours,
            folder=self.folder,
            log=self.accountant.log,
        )
        checkpoints = self.folder / run_folder.CHECKPOINTS if self.folder else config.out
        bars = [ProgressBar(clock)] if self.cluster.is_chief else []
        with contextlib.ExitStack() as stack:
            stack.callback(self._history.close)
            for bar in bars:
                stack.callback(bar.close)
            own = self.own.callbacks
            return train(
                Replicas(trainer),
                batches_of((batches, None, None), self.accountant.account("training")),
                scoring.evaluator(self.accountant) if scoring else None,
                epochs=clock.epochs,
                validation_freq=self._best_model,
                callbacks=[clock, *schedules, self._best_model, *own, self._history, *bars],
                checkpoint_dir=checkpoints,  # Only the chief opens it.
                checkpoint_every=config.checkpoint_every,
            )

    def _compiled(self, loss: Loss, clock: RunClock) -> tuple[keras.Model, list[Schedule]]:
        """Returns a twin of the network with the same weights, and what sets its learning rate."""
        own, data, network = self.own, self.data, network_of(self.model)
        peak = optimizers.peak_rate(self.config, is_trained=self.is_trained)
        is_scheduled = isinstance(own.schedule, LearningRateSchedule)
        with self.model.distribute_strategy.scope():
            if own.optimizer is None:
                rate = own.schedule if is_scheduled else peak
                is_fresh = not (own.model or self.is_trained or self.config.initial_weights)
                fresh = network if is_fresh else None
                optimizer = optimizers.build_optimizer(self.config, rate, fresh)
            else:
                optimizer = own.optimizer
                is_scheduled = not isinstance(optimizer.learning_rate, keras.Variable)
                given = float(keras.ops.convert_to_numpy(optimizer.learning_rate))
                peak = self.config.learning_rate or given
            trainer = keras.Model(network.input, network.output, name=network.name, trainable=None)
            if self.dtype != "float32":
                call_in_mixed_precision(trainer, self.dtype)
            if self.dtype == "float16" and not isinstance(optimizer, LossScaleOptimizer):
                optimizer = LossScaleOptimizer(optimizer)
            metric = MeanIoU(data.profile.scheme.num_classes, ignore_index=data.ignore_index)
            metrics = [metric, *own.metrics_for(self.model, data.ignore_index)]
            trainer.compile(optimizer=optimizer, loss=loss, metrics=metrics)
            if not trainer.optimizer.built:  # Else the step would be traced once more, to build it.
                trainer.optimizer.build(trainer.trainable_variables)
        return trainer, [] if is_scheduled else [Schedule(self.config, clock, peak, own.decay)]

    def _scoring(self, split: str, loss: Loss | None = None) -> TiledScoring:
        metrics = self.own.metrics_for(self.model, self.data.ignore_index)
        return TiledScoring(self.model, self.predictor, self.data, split, loss, metrics=metrics)

    def _announce(self, source: WindowSource, steps: int) -> None:
        if self.cluster.is_chief:
            height, width = source.recipe.window
            name = self.model.name.removeprefix("scaled_")
            say(
                f"Training {name} ({counted(self.model.count_params(), 'weight')}) on "
                f"{counted(len(source), 'sample')} of {height}x{width} an epoch, "
                f"in {counted(steps, 'step')}"
            )

    def _finish(self, source: WindowSource | None) -> dict[str, Any]:
        data = self.data
        split = "val" if data.has("val") else "train"
        if split == "train" and self.cluster.is_chief:
            say("there is no validation data: these scores are of the training data, and flatter")
        unlimited = accountant_without_limits(self.accountant.log)
        scores = self._best_model.best or self._scoring(split).score(unlimited)
        metrics = {**scores.metrics, "best_epoch": self._best_model.best_epoch}
        reviewing = Reviewing(self.model, self.predictor, data, split)
        if data.has("test"):
            own = self.own.metrics_for(self.model, data.ignore_index)
            metrics["test"] = reviewing.score("test", unlimited, own)
        if self.folder is not None:  # First what a user could not do without.
            self._write_model(self.folder, metrics)
        if data.datasets:  # Their faults have been logged, perhaps at other positions.
            unlimited = accountant_without_limits(FaultLog(echo=False))
        # Every worker does this, since one that only waited would look hung.
        reviewing.go_over(("val", "train"), unlimited, time_to_review(self._clock.seconds))
        if self.folder is not None:
            self._write_report(self.folder, metrics, reviewing, source)
        return metrics

    def _write_model(self, folder: RunFolder, metrics: dict[str, Any]) -> None:
        save_model(self.model, folder.path / run_folder.MODEL)
        write_json(folder.path / run_folder.METRICS, metrics)
        self._history.write_history()
        folder.sync()
        config, data = without_places(self.config)
        write_bundle(
            folder.path / run_folder.BUNDLE,
            self.model,
            labels=self.data.profile.scheme,
            image_format=self.data.profile.image_format,
            config=run_folder.config_text(config),
            preparation=self.predictor.preparation,
            data=data,
            metrics=metrics,
        )

    def _write_report(
        self,
        folder: RunFolder,
        metrics: dict[str, Any],
        reviewing: Reviewing,
        source: WindowSource | None,
    ) -> None:
        config, data, rows = self.config, self.data, self._history.rows
        review, restarts = reviewing.reviewer.review(), read_restarts(folder.path)
        facts = RunFacts(
            name=str(config.out),
            config=run_folder.config_text(config),
            measured_in="minutes" if config.minutes else "epochs",
            lines=data.loader.survey.lines if data.loader else (),
            colours=data.profile.scheme.colours,
            class_pixels=data.profile.class_pixels,
            usable=data.usable(per_epoch=max((int(row["samples"]) for row in rows), default=0)),
            metrics=metrics,
            rows=rows,
            points=self._history.points,
            faults=list(self.accountant.log),
            restarts=[(each.step or each.saved_step or 0, each.cause) for each in restarts],
            resumes=self._history.resumes,
            samples=training_examples(data, source, count=8),
            review=review,
            coverage=reviewing.coverage(len(review.rows)),
        )
        self.findings = findings_of(facts)
        write_bytes(folder.path / run_folder.SAMPLES, samples_table(review.rows, facts.names))
        write_bytes(folder.path / run_folder.REPORT, run_page(facts, self.findings).encode())
        say(f"{run_folder.SAMPLES} has {facts.coverage}")
