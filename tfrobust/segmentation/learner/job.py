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
from tfrobust.segmentation.inputs.features import FeatureSource
from tfrobust.segmentation.learner import assembly, optimizers, run_folder
from tfrobust.segmentation.learner.callbacks.best_model import BestModel
from tfrobust.segmentation.learner.callbacks.history_writer import HistoryWriter
from tfrobust.segmentation.learner.callbacks.progress_bar import ProgressBar
from tfrobust.segmentation.learner.callbacks.run_clock import RunClock
from tfrobust.segmentation.learner.callbacks.schedule import Schedule
from tfrobust.segmentation.learner.cases import CaseScorer
from tfrobust.segmentation.learner.config import LearnerConfig
from tfrobust.segmentation.learner.data import Data
from tfrobust.segmentation.learner.data_location import without_places
from tfrobust.segmentation.learner.frozen_encoder import FrozenEncoder
from tfrobust.segmentation.learner.own_parts import OwnParts
from tfrobust.segmentation.learner.run_folder import RunFolder
from tfrobust.segmentation.learner.sample_scoring import Reviewing, time_to_review
from tfrobust.segmentation.learner.samples import training_examples
from tfrobust.segmentation.learner.scoring import Loss, TiledScoring, accountant_without_limits
from tfrobust.segmentation.networks import MeanIoU, lone_images
from tfrobust.segmentation.networks.metrics import OverlapIoU
from tfrobust.segmentation.networks.precision import call_in_mixed_precision
from tfrobust.segmentation.networks.preparation import network_of
from tfrobust.segmentation.predict.bundle import write_bundle
from tfrobust.segmentation.predict.keras_file import save_model
from tfrobust.segmentation.predict.predictor import Predictor
from tfrobust.segmentation.reports.findings import Finding, findings_of
from tfrobust.segmentation.reports.run_facts import RunFacts
from tfrobust.segmentation.reports.run_page import run_page
from tfrobust.segmentation.scores.cases import cases_table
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
    began: float
    is_fold: bool = False
    findings: list[Finding] = dataclasses.field(default_factory=list, init=False)

    def run(self) -> tuple[RobustHistory, dict[str, Any]]:
        """Returns the history and the final metrics, and leaves `model` with its best weights."""
        config, data = self.config, self.data
        loss = self.own.loss_for(self.model) or assembly.build_loss(config, data)
        if self.own.model is not None:  # Better to learn now that it cannot be saved.
            with tempfile.TemporaryDirectory(prefix="tfrobust-") as scratch:
                save_model(self.model, Path(scratch, run_folder.MODEL))
        source, frozen, self._network = None, None, network_of(self.model)
        if not self.own.augment:
            frozen = FrozenEncoder.of(self.model, config, data, self.predictor.preparation)
        if "train" not in data.datasets:
            source = assembly.build_source(config, data, self.model, self.own.augment, frozen)
        self._encoder_seconds = 0.0
        if frozen is not None and isinstance(source, FeatureSource):
            self._network, self.predictor = frozen.decoder, frozen.predictor
            self._encoder_seconds = frozen.compute(source)
        history = self._fit(loss, source)
        if self._best_model.best_weights:
            self._network.set_weights(self._best_model.best_weights)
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
        self._clock = clock = RunClock(config, self.cluster, steps, self.began)
        trainer, schedules = self._compiled(loss, clock)
        # The user's callbacks may watch every epoch's scores.
        by_clock = not (clock.is_by_epochs or self.own.callbacks)
        scoring = self._scoring("val", loss) if data.has("val") else None
        self._best_model = BestModel(
            model=self.model,
            network=self._network,
            scoring=scoring,
            data=data,
            clock=clock,
            every=config.validate_every or (None if by_clock else 1),
            pixels=None if source is None else math.prod(source.recipe.window),
            folder=self.folder,
        )
        shared = self.cluster.gather(round(self._encoder_seconds * 1000))
        self._best_model.encoder_seconds = shared[0][0] / 1000
        self._history = HistoryWriter(
            schedule=next(iter(schedules), None),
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
        own, data, network = self.own, self.data, self._network
        peak = optimizers.peak_rate(self.config, is_trained=self.is_trained)
        is_scheduled = isinstance(own.schedule, LearningRateSchedule)
        with self.model.distribute_strategy.scope():
            if own.optimizer is None:
                rate = own.schedule if is_scheduled else peak
                is_fresh = not (own.model or self.is_trained or self.config.initial_weights)
                fresh = network_of(self.model) if is_fresh else None
                optimizer = optimizers.build_optimizer(self.config, rate, fresh)
            else:
                optimizer = own.optimizer
                is_scheduled = not isinstance(optimizer.learning_rate, keras.Variable)
                given = float(keras.ops.convert_to_numpy(optimizer.learning_rate))
                peak = self.config.learning_rate or given
            trainer = keras.Model(network.input, network.output, name=network.name, trainable=None)
            if self.dtype != "float32":
                call_in_mixed_precision(trainer, self.dtype)
            if lone_images.are_slow() and self.config.dims == 2 and not own.model:
                logits = lone_images.AtLeastTwo(trainer)(network.input)
                trainer = keras.Model(network.input, logits, name=network.name, trainable=None)
            if self.dtype == "float16" and not isinstance(optimizer, LossScaleOptimizer):
                optimizer = LossScaleOptimizer(optimizer)
            kind = MeanIoU if data.task.activation == "softmax" else OverlapIoU
            metric = kind(len(data.task.outputs), ignore_index=data.ignored_target)
            metrics = [metric, *own.metrics_for(self.model, data.ignored_target)]
            trainer.compile(optimizer=optimizer, loss=loss, metrics=metrics)
            if not trainer.optimizer.built:  # Else the step would be traced once more, to build it.
                trainer.optimizer.build(trainer.trainable_variables)
        return trainer, [] if is_scheduled else [Schedule(self.config, clock, peak, own.decay)]

    def _scoring(self, split: str, loss: Loss | None = None) -> TiledScoring:
        metrics = self.own.metrics_for(self.model, self.data.ignored_target)
        return TiledScoring(self.predictor, self.data, split, loss, metrics=metrics)

    def _announce(self, source: WindowSource, steps: int) -> None:
        if self.cluster.is_chief:
            name = self.model.name.removeprefix("scaled_")
            crops = counted(len(source), "crop") + " of " + "x".join(map(str, source.recipe.window))
            weights = sum(math.prod(each.shape) for each in self._network.weights)
            say(
                f"Training {name} ({counted(weights, 'weight')}): "
                f"an epoch is {crops}, in {counted(steps, 'step')}"
            )

    def _finish(self, source: WindowSource | None) -> dict[str, Any]:
        data = self.data
        split = "val" if data.has("val") else "train"
        if split == "train" and self.cluster.is_chief:
            say("there is no validation data: these scores are of the training data, and flatter")
        unlimited = accountant_without_limits(self.accountant.log)
        own = self.own.metrics_for(self.model, data.ignored_target)
        reviewing, unscored = Reviewing(self.predictor, data, split), ["val", "train"]
        self.cases = CaseScorer(data.task) if data.has_volumes or self.is_fold else None
        if self.cases is None:
            metrics = (self._best_model.best or self._scoring(split).score(unlimited)).metrics
        else:
            metrics = reviewing.score(
                unscored.pop(unscored.index(split)), unlimited, own, self.cases
            )
            self.scorer = reviewing.scorer
        metrics = {**metrics, "best_epoch": self._best_model.best_epoch}
        if data.has("test"):
            cases = CaseScorer(data.task) if data.has_volumes else None
            metrics["test"] = reviewing.score("test", unlimited, own, cases)
        self.metrics = metrics
        if self.folder is not None:  # First what a user could not do without.
            self._write_model(self.folder, metrics)
        if data.datasets:  # Their faults have been logged, perhaps at other positions.
            unlimited = accountant_without_limits(FaultLog(echo=False))
        # Every worker does this, since one that only waited would look hung.
        reviewing.go_over(unscored, unlimited, 0 if self.is_fold else time_to_review(self._clock))
        if self.folder is not None:
            self._write_report(self.folder, metrics, reviewing, source)
        return metrics

    @property
    def steps(self) -> int:
        """How many steps the run has made."""
        return self._clock.steps

    def _write_model(self, folder: RunFolder, metrics: dict[str, Any]) -> None:
        save_model(self.model, folder.path / run_folder.MODEL)
        write_json(folder.path / run_folder.METRICS, metrics)
        if self.cases is not None and self.config.dims == 3:
            write_bytes(folder.path / run_folder.CASES, cases_table(self.cases.rows))
        self._history.write_history()
        folder.sync()
        config, data = without_places(
            self.config.replace(**{} if self.config.splits else self.data.implied)
        )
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
            measured_in="minutes" if config.minutes or config.steps else "epochs",
            names=list(data.profile.scheme.names),
            tints=data.profile.scheme.tints,
            better_task=data.loader.survey.better_task if data.loader else None,
            worst_cases=self.cases.worst if self.cases else (),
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
