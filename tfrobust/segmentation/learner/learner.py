"""`Learner`."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import os
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, overload

import keras
import numpy as np
import tensorflow as tf
from keras.optimizers.schedules import LearningRateSchedule

from tfrobust.core.storage import local_copy, output_file, write_bytes
from tfrobust.core.training import RobustHistory, create_strategy
from tfrobust.core.training.distribute.cluster import Cluster
from tfrobust.faults import FaultError, FaultLog, UsageError, say
from tfrobust.segmentation.data import LabelScheme, PathLike
from tfrobust.segmentation.inputs import Augment
from tfrobust.segmentation.learner import assembly, devices, folders, run_folder
from tfrobust.segmentation.learner.callbacks.run_clock import started_at
from tfrobust.segmentation.learner.callbacks.schedule import Decay
from tfrobust.segmentation.learner.cases import CaseScorer
from tfrobust.segmentation.learner.config import LearnerConfig
from tfrobust.segmentation.learner.data import Data, check_dataset
from tfrobust.segmentation.learner.data_location import is_same_data
from tfrobust.segmentation.learner.folds import cross_validate, fold_folders, validate_folds
from tfrobust.segmentation.learner.inherited_config import inherited_config, own_data
from tfrobust.segmentation.learner.job import Job
from tfrobust.segmentation.learner.own_parts import Measure, OwnParts
from tfrobust.segmentation.learner.planning.hints import hints
from tfrobust.segmentation.learner.planning.plan import SURVEYED_KEYS, Plan
from tfrobust.segmentation.learner.planning.planner import Planner
from tfrobust.segmentation.learner.sample_scoring import Reviewing
from tfrobust.segmentation.learner.samples import training_examples
from tfrobust.segmentation.learner.scoring import (
    Loss,
    Prediction,
    TiledScoring,
    accountant_without_limits,
)
from tfrobust.segmentation.networks import list_models
from tfrobust.segmentation.predict.arrays import predict_file
from tfrobust.segmentation.predict.bundle import Bundle, export_model, read_bundle
from tfrobust.segmentation.predict.keras_file import CustomObjects
from tfrobust.segmentation.predict.predictor import Predictor
from tfrobust.segmentation.predict.preparation import Preparation
from tfrobust.segmentation.predict.runtimes import keras_runtime, onnx_runtime
from tfrobust.segmentation.reports import plots
from tfrobust.segmentation.reports.examples import Example
from tfrobust.segmentation.reports.findings import Finding
from tfrobust.segmentation.scores.cases import cases_table
from tfrobust.segmentation.scores.samples import samples_table
from tfrobust.segmentation.tasks import task_of

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Split = Literal["train", "val", "test", "all"]


class Learner:
    """Trains, scores and uses a segmentation model, through whatever is wrong with the data.

    ```python
    learner = Learner(LearnerConfig(data="samples/nuclei", out="runs/nuclei", minutes=2))
    learner.train()
    classes = learner.predict(image)
    ```

    Each keyword takes the place of what the configuration would build.

    Args:
        config: The settings.
        model: From NHWC images to logits or probabilities: one for each class, or one in all for
            two classes. It is given standardised pixels, unless it rescales them itself.
        loss: Of int32 (N, H, W) class numbers, where ignored pixels hold 255, and the outputs.
        metrics: Keras metrics, or functions that take what a loss takes. They add to the scores.
        augment: A function from the NumPy image and mask of a crop to the same two. If it has a
            parameter `random`, that is given a seeded `numpy.random.Generator`.
        optimizer: Its learning rate is the peak of the schedule, unless it is a schedule itself.
        schedule: A function from the share of the run that is done to a factor of the learning
            rate, or a Keras `LearningRateSchedule`.
        callbacks: Keras callbacks. They see `val_loss`, `val_mean_iou` and `val_pixel_accuracy`.
        train_data: Batches of (images, masks), used as they are.
        validation_data: Likewise.
        test_data: Likewise.
        class_names: The classes of these data sets, where there is no folder to tell them.
        custom_objects: Your own layers, to load `initial_weights` or a bundle.

    Attributes:
        faults: Every fault so far.
        metrics: The document of `metrics.json`, after training or from a bundle.
        findings: What is wrong with the run, after training. Each prints as a few sentences.
    """

    def __init__(
        self,
        config: LearnerConfig,
        *,
        model: keras.Model | None = None,
        loss: Loss | None = None,
        metrics: Sequence[keras.Metric | Measure] = (),
        augment: Augment | None = None,
        optimizer: keras.optimizers.Optimizer | None = None,
        schedule: Decay | LearningRateSchedule | None = None,
        callbacks: Sequence[keras.callbacks.Callback] = (),
        train_data: tf.data.Dataset | None = None,
        validation_data: tf.data.Dataset | None = None,
        test_data: tf.data.Dataset | None = None,
        class_names: Sequence[str] | None = None,
        custom_objects: CustomObjects = None,
    ) -> None:
        if augment is not None and train_data is not None:
            raise UsageError("augment changes the crops of a folder. Map it over your train_data.")
        given = {"train": train_data, "val": validation_data, "test": test_data}
        self._datasets = {split: each for split, each in given.items() if each is not None}
        for split, dataset in self._datasets.items():
            check_dataset(dataset, f"The {split} data")
        self.faults = FaultLog()
        self.metrics: dict[str, Any] | None = None
        self.findings: list[Finding] = []
        self._own = OwnParts(
            model=model,
            loss=loss,
            metrics=metrics,
            augment=augment,
            optimizer=optimizer,
            schedule=schedule,
            callbacks=callbacks,
        )
        self._class_names = class_names
        self._custom_objects = custom_objects
        self._bundle: Bundle | None = None
        self._began_trained = False
        self._found: Data | None = None
        self._model: keras.Model | None = None
        self._predictors: dict[str, Predictor] = {}
        self._job: Job | None = None
        self.config = config

    @classmethod
    def from_bundle(
        cls,
        source: str | os.PathLike[str],
        config: LearnerConfig | None = None,
        *,
        loss: Loss | None = None,
        metrics: Sequence[keras.Metric | Measure] = (),
        augment: Augment | None = None,
        callbacks: Sequence[keras.callbacks.Callback] = (),
        custom_objects: CustomObjects = None,
    ) -> Learner:
        """Returns a learner with the model and labels of a bundle or a run folder.

        The keys that are set in `config` change the bundle's: give it `data` to validate, and
        `out` as well to train further.
        """
        bundle = read_bundle(source)
        merged = inherited_config(bundle, config or LearnerConfig(), origin=os.fspath(source))
        learner = cls(
            merged,
            loss=loss,
            metrics=metrics,
            augment=augment,
            callbacks=callbacks,
            custom_objects=custom_objects,
        )
        learner._bundle, learner.metrics, learner._began_trained = bundle, bundle.metrics, True
        return learner

    @property
    def config(self) -> LearnerConfig:
        """The settings. Once there is a model, those of the plan are among them."""
        return self._config

    @config.setter
    def config(self, given: LearnerConfig) -> None:
        self._config, is_folder = given.with_absolute_paths(), "train" not in self._datasets
        self._planner = Planner(given=self._config, own=self._own, trains_on_folder=is_folder)
        self._plan: Plan | None = None

    @property
    def model(self) -> keras.Model:
        """The model, from raw pixel values to logits. After `train` it has the best weights."""
        if self._model is None:
            self._planned()
            with self._strategy.scope():
                keras.utils.set_random_seed(self.config.seed)
                if self._bundle is not None:
                    model = self._bundle.keras_model(custom_objects=self._custom_objects)
                else:
                    profile, own = self._data.profile, self._own.model
                    model = assembly.build_model(self.config, profile, own, self._custom_objects)
                self._model = self._preparation().around(model)
        return self._model

    @property
    def class_names(self) -> list[str]:
        """The name of each class, in the order of the logits."""
        return list(task_of(self._scheme).outputs)

    @property
    def is_chief(self) -> bool:
        """Whether this process writes the run folder. In a cluster, only one does."""
        return self._cluster.is_chief

    def plan(self) -> str:
        """Chooses the settings that were left open, sets them in `config`, and says why."""
        given = self._planner.given
        named = Plan.of(given, SURVEYED_KEYS, "none, since the model is your choice")
        return "\n".join([*(self._planned().lines(given) or named.lines(given)), *self._hints()])

    def train(self) -> RobustHistory:
        """Trains, or goes on with the run in `config.out`, and writes its files.

        Raises:
            TooManyFaults: Past the fault limit.
            UsageError: If the data, the settings or the folder cannot be used.
        """
        return self._train(started_at())

    def _train(self, began: float, *, is_fold: bool = False) -> RobustHistory:
        config, cluster = self._planner.given, self._cluster
        if config.out is None:
            raise UsageError("Training needs a folder to write in. Set out, or pass --out RUN.")
        if config.workers > 1 and cluster.size == 1:
            raise UsageError("For several workers, run this under tfrobust supervise --workers N.")
        if config.folds:
            return self._cross_validate(began)
        if config.deterministic:
            tf.config.experimental.enable_op_determinism()
        fastest = self._fastest_precision()
        opened = run_folder.opened(config, fastest, self._planner.keys)
        with opened if self.is_chief else contextlib.nullcontext() as folder:
            self._enter(folder)
            accountant = cluster.accountant(config.policy(), self.faults)
            self._data.enforce_limit(accountant)
            self._agree_on_plan(folder)
            held = folder.held(self.config).precision if folder else ""
            dtype = cluster.from_chief(held.encode()).decode()
            if dtype == "auto":  # A run that did not begin in float16 cannot go on in it.
                dtype = "bfloat16" if fastest == "bfloat16" else "float32"
            if self.is_chief:
                devices.announce(self._strategy, dtype, cluster.size)
            self._job = job = Job(
                config=self.config,
                own=self._own,
                model=self.model,
                is_trained=self._bundle is not None,
                predictor=self._predictor("keras"),
                data=self._data,
                cluster=cluster,
                folder=folder,
                accountant=accountant,
                dtype=dtype,
                began=began,
                is_fold=is_fold,
            )
            history, self.metrics = job.run()
            self.findings = job.findings
        self._predictors.pop("onnx", None)
        cluster.gather(0)  # A worker that left before the chief had written would look lost.
        history.faults = list(self.faults)
        return history

    def _cross_validate(self, began: float) -> RobustHistory:
        """Trains each fold with a learner of its own, and then stands for their average."""
        own = self._own
        is_own = own.model or own.optimizer or self._datasets or self._began_trained
        if is_own or self._cluster.size > 1:
            raise UsageError(
                "fold all/N builds a new model for each fold, in one process. With your own model, "
                "data sets or workers, train each fold K/N on its own."
            )
        parts = {
            key: getattr(own, key)
            for key in ("loss", "metrics", "augment", "schedule", "callbacks")
        }

        def train(config: LearnerConfig, began: float) -> tuple[Job, RobustHistory]:
            learner = Learner(config, **parts, custom_objects=self._custom_objects)
            history = learner._train(began, is_fold=True)
            for fault in learner.faults:
                self.faults.record(fault, quiet=True)
            assert learner._job is not None
            return learner._job, history

        history, self.metrics = cross_validate(self._planner.given, train, began)
        self._bundle, self._model, self._predictors = read_bundle(str(self.config.out)), None, {}
        return history

    def validate(
        self,
        split: Split | None = "val",
        *,
        samples: str | os.PathLike[str] | None = None,
        cases: str | os.PathLike[str] | None = None,
        runtime: Literal["keras", "onnx"] = "keras",
    ) -> dict[str, Any]:
        """Returns the metrics of a split, as `metrics.json` holds them.

        Args:
            split: `None` chooses as `tfrobust evaluate` does: the test split, else a validation
                split that the model has not been trained on, else everything.
            samples: A file to write as `samples.csv`, with a row for each sample of `split`. With
                `None` for a split, it has those of every split.
            cases: A file to write with the Dice and HD95 of each case and class of `split`.
            runtime: What runs the model.
        """
        chosen, accountant = split or self._default_split(), accountant_without_limits(self.faults)
        data, is_of_folds = self._data, bool(self.config.folds and chosen == "val")
        own = self._own.metrics and self._own.metrics_for(self.model, data.ignored_target)
        scorer = CaseScorer(data.task) if cases or data.has_volumes or is_of_folds else None
        if samples is None and scorer is None:
            scoring = TiledScoring(self._predictor(runtime), data, chosen, metrics=own)
            return scoring.score(accountant).metrics
        with contextlib.ExitStack() as stack:  # A file that cannot be written is known at once.
            files = [name and stack.enter_context(output_file(name)) for name in (samples, cases)]
            if is_of_folds:
                metrics, reviewed, rows = validate_folds(self._folds(runtime), accountant)
            else:
                reviewing = Reviewing(self._predictor(runtime), data)
                metrics, rows = (
                    reviewing.score(chosen, accountant, own, scorer),
                    scorer and scorer.rows,
                )
                if samples and split is None and chosen != "all":
                    reviewing.go_over(
                        [s for s in ("train", "val", "test") if s != chosen], accountant
                    )
                reviewed = reviewing.reviewer.review().rows
            tables = samples_table(reviewed, data.profile.scheme.names), cases_table(rows or ())
            for scratch, table in zip(files, tables, strict=True):
                if isinstance(scratch, Path):
                    scratch.write_bytes(table)
        return metrics

    def _folds(self, runtime: str) -> Iterator[tuple[Predictor, Data]]:
        """Yields the model and the data of each fold."""
        assert self._bundle is not None
        for folder in fold_folders(self._bundle.run, self.config.folds):
            places = own_data(read_bundle(folder), origin=folder)
            learner = Learner.from_bundle(folder, LearnerConfig(**places))
            yield learner._predictor(runtime), learner._data

    def statistics(self) -> dict[str, Any]:
        """Returns the pairs in each split, and the training images' and classes' statistics."""
        data, profile = self._data, self._data.profile
        return {
            "pairs": {split: len(data.pairs(split)) for split in ("train", "val", "test")},
            "rejected": len(data.rejected),
            "mean": list(profile.mean),
            "std": list(profile.std),
            "class_pixels": dict(zip(profile.scheme.names, profile.class_pixels, strict=True)),
        }

    @overload
    def predict(
        self,
        images: np.ndarray | PathLike,
        *,
        probabilities: bool = ...,
        output_size: tuple[int, int] | None = ...,
        runtime: Literal["keras", "onnx"] = ...,
    ) -> np.ndarray: ...

    @overload
    def predict(
        self,
        images: list[str] | list[Path],
        *,
        probabilities: bool = ...,
        output_size: tuple[int, int] | None = ...,
        runtime: Literal["keras", "onnx"] = ...,
    ) -> list[np.ndarray]: ...

    def predict(
        self,
        images: Any,
        *,
        probabilities: bool = False,
        output_size: tuple[int, int] | None = None,
        runtime: Literal["keras", "onnx"] = "keras",
    ) -> np.ndarray | list[np.ndarray]:
        """Returns the class of each pixel, or the probability of each class along a last axis.

        For `objects` it is the number of each pixel's object, and for `multilabel` a last axis that
        is true for each class that is there.

        Args:
            images: An image file, or raw pixels: (H, W), (H, W, C) or a batch (N, H, W, C). A
                list of files, which may differ in size, gives a list. A volume is a batch of its
                slices, or its file.
            probabilities: Whether to return probabilities.
            output_size: The height and width of the result. By default, those of the image.
            runtime: What runs the model.
        """
        predictor = self._predictor(runtime)

        def predict(image: Any) -> np.ndarray:
            options: Any = {"probabilities": probabilities, "output_size": output_size}
            if not isinstance(image, str | os.PathLike):
                return predictor.predict(image, **options)
            form, limits = (
                (self._bundle or self._data.profile).image_format,
                folders.limits_of(self.config),
            )
            return predict_file(predictor, str(local_copy(image)), form, limits, **options)

        try:
            is_list = isinstance(images, list | tuple)
            if is_list and all(isinstance(each, str | os.PathLike) for each in images):
                return list(map(predict, images))
            return predict(images)
        except FaultError as error:
            raise UsageError(f"Cannot predict: {error.fault}") from None

    def predict_dataset(
        self, split: Split = "val", *, runtime: Literal["keras", "onnx"] = "keras"
    ) -> Iterator[Prediction]:
        """Yields the `key`, `image`, `mask` and predicted `classes` of each readable sample."""
        scoring = TiledScoring(self._predictor(runtime), self._data, split)
        return scoring.predictions(accountant_without_limits(self.faults))

    def export_onnx(self, path: str | os.PathLike[str]) -> None:
        """Writes the model, with its input scaling and class names, as a verified ONNX file."""
        export_model(self.model, path, self._scheme, self._preparation())

    def plot_batch(self, count: int = 8) -> Figure:
        """Returns a figure of augmented training samples and their masks."""
        data, source = self._data, None
        if "train" not in data.datasets:
            model = self.model
            source = assembly.build_source(self.config, data, model, self._own.augment)
        examples = training_examples(data, source, count=count)
        return plots.examples_figure(examples, self._scheme.names, self._scheme.colours)

    def plot_predictions(self, split: Split = "val", count: int = 4) -> Figure:
        """Returns a figure of the first images of a split, with their masks and predictions."""
        examples = [
            Example.of(str(each.key), each.image, each.mask, each.classes)
            for each in itertools.islice(self.predict_dataset(split), count)
        ]
        return plots.examples_figure(examples, self._scheme.names, self._scheme.colours)

    @functools.cached_property
    def _strategy(self) -> tf.distribute.Strategy:
        own = self._own.model
        return create_strategy(self.config.strategy) if own is None else own.distribute_strategy

    @functools.cached_property
    def _cluster(self) -> Cluster:
        return Cluster(self._strategy)

    @property
    def _data(self) -> Data:
        return self._found or self._find_data(b"")

    @property
    def _scheme(self) -> LabelScheme:
        return self._bundle.labels if self._bundle else self._data.profile.scheme

    def _hints(self) -> list[str]:
        """Returns the plan's lines on flags that would suit the data better."""
        data = self._found
        return hints(data.loader.survey, self.config) if data and data.loader else []

    def _fastest_precision(self) -> str:
        """Returns what `auto` stands for. Only the zoo, on scaled pixels, is known to be safe."""
        name = self.model.name.removeprefix("scaled_") if self._bundle else self.config.model
        is_safe = self._own.model is None and name in list_models() and self.config.standardize
        return devices.fastest_precision(self._strategy) if is_safe else "float32"

    def _planned(self) -> Plan:
        """Returns the plan: that of a run that goes on in a local folder, or else a new one."""
        if self._bundle is not None:
            return Plan()
        if self._plan is None:
            given, keys = self._planner.given, self._planner.keys
            stored = given.out and run_folder.stored_plan(Path(given.out), given, keys)
            self._plan = stored or self._planner.plan(self._data, self._strategy)
            self._config = self._plan.applied_to(given)
        return self._plan

    def _agree_on_plan(self, folder: run_folder.RunFolder | None) -> None:
        """Gives every worker the chief's plan, which the chief prints and stores."""
        given, message = self._planner.given, b""
        if folder is not None:
            self._plan = plan = folder.plan or self._planned()
            for line in (*plan.lines(given), *self._hints()):
                say(line)
            if folder.plan is None:
                folder.write_config(plan.applied_to(given), plan.lines(given))
            message = plan.to_bytes()
        self._plan = Plan.from_bytes(self._cluster.from_chief(message))
        earlier, self._config = self.config, self._plan.applied_to(given)
        if self._cluster.any(earlier.model_dump() != self.config.model_dump()):
            self._model, self._predictors = None, {}

    def _find_data(self, stored: bytes) -> Data:
        is_chief, earlier = self.is_chief, self._found
        self._found = data = Data(
            self.config,
            self._datasets,
            class_names=self._class_names,
            bundle=self._bundle,
            stored=stored,
        )
        if earlier is not None and earlier.profile != data.profile:
            self._model, self._predictors = None, {}
        for line in data.loader.survey.lines if data.loader and is_chief and not earlier else ():
            say(line)
        for fault in data.faults():
            self.faults.record(fault)
        return data

    def _enter(self, folder: run_folder.RunFolder | None) -> None:
        """Takes up the log and the survey that the folder keeps, or starts them."""
        stored, earlier = b"", list(self.faults)
        if folder is None:
            self.faults = FaultLog(echo=False)
        else:
            self.faults = FaultLog(folder.path / run_folder.FAULTS)
            with contextlib.suppress(OSError):
                (folder.path / run_folder.FAULTS).touch()
            stored = folder.data
        for fault in earlier:
            self.faults.record(fault, quiet=True)
        stored = self._cluster.from_chief(stored)
        data = self._find_data(stored) if stored else self._data
        if folder is not None:
            with folder.writing(run_folder.DATA) as path:
                write_bytes(path, data.to_bytes())
            if data.loader is not None:
                with folder.writing(run_folder.SPLITS) as path:
                    write_bytes(path, folders.splits_table(data.loader.survey))

    def _predictor(self, runtime: str) -> Predictor:
        if runtime not in ("keras", "onnx"):
            raise UsageError(f"There is no runtime {runtime!r}. Choose keras or onnx.")
        if runtime not in self._predictors:
            if runtime == "keras":
                made = keras_runtime(self.model)
            elif self._bundle is not None and self._model is None:
                made = onnx_runtime(self._bundle.onnx())
            else:
                with tempfile.TemporaryDirectory(prefix="tfrobust-") as scratch:
                    self.export_onnx(path := Path(scratch, "model.onnx"))
                    made = onnx_runtime(path)
            made = dataclasses.replace(made, preparation=self._preparation())
            self._predictors[runtime] = Predictor(made, tile_size=self.config.tile_size)
        return self._predictors[runtime]

    def _preparation(self) -> Preparation:
        """Returns what happens to images on their way to the network, once the plan is made."""
        config, found = self.config, Preparation()
        if self._bundle is not None:
            found = self._bundle.preparation
        elif "train" not in self._datasets:
            found = Preparation.of(self._data.profile.image_format)
        if self._bundle is None:
            found = dataclasses.replace(found, spacing=config.spacing, task=self._scheme.task)
        return found.resizing(config.resize, config.resize_from)

    def _default_split(self) -> str:
        data = self._data
        is_made_up = data.loader is not None and data.loader.survey.held_out
        is_foreign = self._bundle is not None and not is_same_data(self._bundle, self.config)
        if data.has("test"):
            return "test"
        return "val" if data.has("val") and not (is_made_up and is_foreign) else "all"
