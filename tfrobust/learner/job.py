"""One start of a run: trains in its folder, then writes the results."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import keras
from keras.optimizers.schedules import LearningRateSchedule

from tfrobust.faults import FaultLog, FaultPolicy, counted, say
from tfrobust.guards import guarded_batches
from tfrobust.inputs import Feed
from tfrobust.learner import assembly, optimizers, run_folder
from tfrobust.learner.config import LearnerConfig
from tfrobust.learner.data import Data
from tfrobust.learner.progress import ProgressBar
from tfrobust.learner.records import Records
from tfrobust.learner.run_folder import RunFolder
from tfrobust.learner.samples import training_examples
from tfrobust.learner.schedule import Decay, Pace, Schedule
from tfrobust.learner.scoring import Loss, Scorer
from tfrobust.learner.validation import Validation
from tfrobust.models import MeanIoU
from tfrobust.reports.run_page import RunFacts, run_page
from tfrobust.serving import Predictor, save_model, write_bundle
from tfrobust.storage import working_path, write_bytes, write_json
from tfrobust.supervisor import read_restarts
from tfrobust.training import RobustHistory, fit_robust
from tfrobust.training.distribute.cluster import Cluster


@dataclasses.dataclass(frozen=True, kw_only=True)
class OwnParts:
    """What the user gives in place of the configured parts."""

    model: keras.Model | None
    loss: Loss | None
    optimizer: keras.optimizers.Optimizer | None
    schedule: Decay | LearningRateSchedule | None
    callbacks: Sequence[keras.callbacks.Callback]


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
    log: FaultLog

    def run(self) -> tuple[RobustHistory, dict[str, Any]]:
        """Returns the history and the final metrics, and leaves `model` with its best weights."""
        config, data = self.config, self.data
        loss = self.own.loss or assembly.build_loss(config, data)
        self._scorer = Scorer(self.model, self.predictor, data, loss)
        if self.own.model is not None:  # Better to learn now that it cannot be saved.
            with tempfile.TemporaryDirectory(prefix="tfrobust-") as scratch:
                save_model(self.model, Path(scratch, run_folder.MODEL))
        feed = None if "train" in data.datasets else assembly.build_feed(config, data, self.model)
        history = self._fit(loss, feed)
        if self._validation.best_weights:
            self.model.set_weights(self._validation.best_weights)
        return history, self._finish(feed)

    def _fit(self, loss: Loss, feed: Feed | None) -> RobustHistory:
        config, data = self.config, self.data
        assert config.out is not None
        if feed is None:
            batches = data.datasets["train"]
            steps = max(int(batches.cardinality()), 0) or None
        else:
            batches = guarded_batches(feed, config.batch_size, fault_log=FaultLog(echo=False))
            steps = math.ceil(len(feed) / config.batch_size)
            self._announce(feed, steps)
        pace = Pace(config, self.cluster, steps)
        trainer, schedules = self._compiled(loss, pace)
        by_clock = pace.budget and not self.own.callbacks  # Theirs may watch every epoch's scores.
        self._validation = Validation(
            model=self.model,
            scorer=self._scorer,
            data=data,
            pace=pace,
            every=config.validate_every or (None if by_clock else 1),
            pixels=None if feed is None else math.prod(feed.recipe.window),
            folder=self.folder,
            log=self.log,
        )
        self._records = Records(
            pace=pace,
            validation=self._validation,
            colours=data.basis.scheme.colours,
            folder=self.folder,
            log=self.log,
        )
        bars = [ProgressBar(pace)] if self.cluster.is_chief else []
        with contextlib.ExitStack() as stack:
            stack.callback(self._records.close)
            for bar in bars:
                stack.callback(bar.close)
            own = self.own.callbacks
            return fit_robust(
                trainer,
                batches,
                epochs=pace.epochs,
                verbose=0,
                callbacks=[pace, *schedules, self._validation, *own, self._records, *bars],
                policy=FaultPolicy(max_fault_fraction=config.max_fault_fraction),
                fault_log=self.log,
                checkpoint_dir=working_path(config.out) / run_folder.CHECKPOINTS,
                checkpoint_every=config.checkpoint_every,
            )

    def _compiled(self, loss: Loss, pace: Pace) -> tuple[keras.Model, list[Schedule]]:
        """Returns a twin of the model that shares its weights, and what sets its learning rate."""
        own, data = self.own, self.data
        peak = optimizers.peak_rate(self.config, is_trained=self.is_trained)
        is_scheduled = isinstance(own.schedule, LearningRateSchedule)
        with self.model.distribute_strategy.scope():
            if own.optimizer is None:
                rate = own.schedule if is_scheduled else peak
                is_fresh = not (own.model or self.is_trained or self.config.initial_weights)
                fresh = self.model if is_fresh else None
                optimizer = optimizers.build_optimizer(self.config, rate, fresh)
            else:
                optimizer = own.optimizer
                is_scheduled = not isinstance(optimizer.learning_rate, keras.Variable)
                given = float(keras.ops.convert_to_numpy(optimizer.learning_rate))
                peak = self.config.learning_rate or given
            trainer = keras.Model(
                self.model.input, self.model.output, name=self.model.name, trainable=None
            )
            metric = MeanIoU(data.basis.scheme.num_classes, ignore_index=data.ignore_index)
            trainer.compile(optimizer=optimizer, loss=loss, metrics=[metric])
            if not trainer.optimizer.built:  # Else the step would be traced once more, to build it.
                trainer.optimizer.build(trainer.trainable_variables)
        return trainer, [] if is_scheduled else [Schedule(self.config, pace, peak, own.schedule)]

    def _announce(self, feed: Feed, steps: int) -> None:
        if self.cluster.is_chief:
            height, width = feed.recipe.window
            name = self.model.name.removeprefix("scaled_")
            say(
                f"Training {name} ({counted(self.model.count_params(), 'weight')}) on "
                f"{counted(len(feed), 'sample')} of {height}x{width} an epoch, "
                f"in {counted(steps, 'step')}"
            )

    def _finish(self, feed: Feed | None) -> dict[str, Any]:
        config, data, basis = self.config, self.data, self.data.basis
        split = "val" if data.has("val") else "train"
        if split == "train" and self.cluster.is_chief:
            say("there is no validation data: these scores are of the training data, and flatter")
        scores = self._validation.best or self._scorer.score(split, self.log)
        metrics = {**scores.metrics, "best_epoch": self._validation.best_epoch}
        if data.has("test"):
            metrics["test"] = self._scorer.score("test", self.log).metrics
        if self.folder is None:
            return metrics
        path = self.folder.path
        save_model(self.model, path / run_folder.MODEL)
        write_json(path / run_folder.METRICS, metrics)
        self._records.write_history()
        self.folder.sync()
        facts = RunFacts(
            name=str(config.out),
            config=run_folder.config_text(config),
            lines=data.loader.survey.lines if data.loader else (),
            colours=basis.scheme.colours,
            metrics=metrics,
            rows=self._records.rows,
            points=self._records.points,
            faults=list(self.log),
            restarts=[
                (each.step or each.saved_step or 0, each.cause) for each in read_restarts(path)
            ],
            resumes=self._records.resumes,
            samples=training_examples(data, feed, count=8),
            ranked=scores.ranked,
        )
        write_bytes(path / run_folder.REPORT, run_page(facts).encode())
        write_bundle(
            path / run_folder.BUNDLE,
            self.model,
            labels=basis.scheme,
            image_format=basis.image_format,
            config=facts.config,
            resize=config.resize,
            metrics=metrics,
        )
        return metrics
