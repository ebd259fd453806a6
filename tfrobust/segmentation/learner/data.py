"""The data of a job, from folders or from the user's own data sets."""

from __future__ import annotations

import contextlib
import dataclasses
import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tfrobust.core.liveness import watch
from tfrobust.faults import Accountant, Fault, UsageError
from tfrobust.segmentation.data import (
    DatasetFiles,
    DatasetSummary,
    ImageFormat,
    LabelScheme,
    SplitOptions,
    SurveyedPair,
    exclusions_of,
    survey_dataset,
)
from tfrobust.segmentation.data.data_options import (
    SPLIT_KEYS,
)
from tfrobust.segmentation.data.splits.holdout import for_training
from tfrobust.segmentation.inputs import (
    PART_BYTES,
    Loader,
    PixelCache,
    as_given,
    class_pixels,
    rejections,
)
from tfrobust.segmentation.inputs.array_store import ArrayStore
from tfrobust.segmentation.learner import folders
from tfrobust.segmentation.learner.config import (
    LearnerConfig,
)
from tfrobust.segmentation.learner.data_location import is_same_data, read_run_file, settings_of_run
from tfrobust.segmentation.predict.bundle import Bundle, implied_settings
from tfrobust.segmentation.tasks import task_of

SPLITS = ("train", "val", "test", "all")

_BATCHES_MEASURED = 32


@dataclasses.dataclass(frozen=True, kw_only=True)
class DataProfile:
    """What a model and its loss are built on. A run keeps it, however its files change."""

    scheme: LabelScheme
    image_format: ImageFormat
    mean: Sequence[float]
    std: Sequence[float]
    class_pixels: Sequence[int]

    def to_dict(self) -> dict[str, Any]:
        """Returns the fields as JSON values."""
        return {**dataclasses.asdict(self), "scheme": self.scheme.to_dict()}

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> DataProfile:
        """Reads what `to_dict` returned."""
        scheme, form = (
            LabelScheme.from_dict(stored["scheme"]),
            ImageFormat(**stored["image_format"]),
        )
        return cls(**{**stored, "scheme": scheme, "image_format": form})


class Data:
    """The splits of a job. A data set that the user gives takes the place of the folder's split.

    Attributes:
        profile: The classes, bands and statistics.
        datasets: The user's own data sets, by split.
        loader: What reads the folder, if there is one.
        rejected: The pairs that the survey left out, each with its error.
        ignore_index: What ignored pixels hold in the masks.
        task: What is predicted.
        implied: The settings that keep the splits of a run that an earlier release began.
        store: Where resampled volumes and an encoder's features are kept.
    """

    def __init__(
        self,
        config: LearnerConfig,
        datasets: Mapping[str, tf.data.Dataset],
        *,
        class_names: Sequence[str] | None,
        bundle: Bundle | None,
        stored: bytes = b"",
    ) -> None:
        self.datasets = datasets
        self.loader: Loader | None = None
        self._stamp = ""
        self._dataset_files: DatasetFiles | None = None
        earlier = _read(stored)
        self.implied: dict[str, Any] = earlier.get("implied", {})
        self.store = ArrayStore(config.cache_megabytes * 2**20)
        if datasets and (config.dims == 3 or config.task not in (None, "semantic")):
            raise UsageError("dims and task need a folder as data. Drop your own data sets.")
        profile = DataProfile.from_dict(earlier["basis"]) if earlier else None
        if config.data or config.images or config.masks or not datasets:
            survey = self._survey(config, earlier, profile, bundle)
            if bundle and bundle.implied and not earlier and _is_copy(survey, bundle):
                self.implied = bundle.implied
                if not config.splits:  # Otherwise the survey would be the same.
                    survey = self._survey(config, earlier, profile, bundle)
            cache = PixelCache(config.cache_megabytes * 2**20, turnover=PART_BYTES)
            self.loader = Loader(survey, limits=folders.limits_of(config), cache=cache)
            found = _profile_of_survey(survey)
            self.ignore_index = survey.scheme.ignore_index
        else:
            found = _profile_of_dataset(datasets, config, class_names, bundle)
            self.ignore_index = (*found.scheme.ignored, found.scheme.ignore_index)[0]
        self.profile = profile or found
        self.task = task_of(self.profile.scheme)
        self.rejected = rejections(self.loader.survey) if self.loader else {}

    @property
    def ignored_target(self) -> int:
        """What ignored pixels hold where the loss sees them."""
        return self.task.ignore_index if self.loader else self.ignore_index

    @property
    def has_volumes(self) -> bool:
        """Whether most pairs are slices of volumes whose spacing is known."""
        return sum(bool(each.spacing) for each in self.pairs("all")) * 2 > len(self.pairs("all"))

    def to_bytes(self) -> bytes:
        """Returns what a later start of the same run is given as `stored`."""
        survey = self.loader and self.loader.survey.to_dict(self._dataset_files)
        parts = {"basis": self.profile.to_dict(), "stamp": self._stamp, "survey": survey}
        return json.dumps({"version": 1, **parts, "implied": self.implied}).encode()

    def pairs(self, split: str) -> list[SurveyedPair]:
        """Returns the folder's usable pairs in `split`."""
        found = self.loader.survey.pairs if self.loader else ()
        return [each for each in found if split in ("all", each.pair.split)]

    def usable(self, *, per_epoch: int) -> int:
        """Returns how many samples could be read. Of the user's data set, an epoch tells."""
        failures = self.loader.failures if self.loader else {}
        pairs = sum(each.pair not in failures for each in self.pairs("all"))
        return pairs + per_epoch * ("train" in self.datasets)

    def has(self, split: str) -> bool:
        """Returns whether `split` has any sample."""
        return split in self.datasets or bool(self.pairs(split))

    def require(self, split: str) -> None:
        """Refuses a split that has no sample."""
        if split not in SPLITS:
            raise UsageError(f"There is no split {split!r}. Choose from {', '.join(SPLITS)}.")
        if not self.has(split):
            others = ", ".join(each for each in SPLITS if self.has(each))
            raise UsageError(f"The data has no usable pair in a {split} split. It has: {others}.")

    def faults(self) -> list[Fault]:
        """Returns what the survey found."""
        return [as_given(fault) for fault in self.loader.survey.faults] if self.loader else []

    def enforce_limit(self, accountant: Accountant) -> None:
        """Raises `TooManyFaults` if the survey has left out too many of the folder's pairs."""
        account = accountant.account("pairs", len(self.pairs("all")) + len(self.rejected))
        for pair, fault in self.rejected.items():
            account.drop(pair.id, fault)

    def _survey(
        self,
        config: LearnerConfig,
        earlier: Mapping[str, Any],
        profile: DataProfile | None,
        bundle: Bundle | None,
    ) -> DatasetSummary:
        options = folders.options_of(config.replace(**{} if config.splits else self.implied))
        dataset_files = options.discover()
        is_trained_on = bool(config.out or (bundle and is_same_data(bundle, config)))
        if is_trained_on and "train" not in self.datasets:
            dataset_files = for_training(dataset_files)
        self._dataset_files, self._stamp = dataset_files, folders.stamp_of(dataset_files, config)
        if earlier.get("stamp") == self._stamp:
            return DatasetSummary.from_dict(earlier["survey"], dataset_files)
        scheme, form = (profile.scheme, profile.image_format) if profile else (None, None)
        if profile is None and bundle is not None:
            scheme, form = _scheme_for(bundle.labels, config), bundle.image_format
        labels = options.labels
        if bundle is not None:
            if labels.task not in (None, bundle.labels.task):
                raise UsageError(
                    f"The model is for --task {bundle.labels.task}. To train it for another, "
                    "start a new run with it as initial_weights."
                )
            labels = dataclasses.replace(labels, task=bundle.labels.task)
        survey = survey_dataset(
            dataset_files,
            labels=labels,
            limits=folders.limits_of(config),
            exclude=exclusions_of(config.exclude, dataset_files),
            cuts_scene=is_trained_on or bundle is None,
            split_options=_split_options(options.split, config, earlier, bundle),
            scheme=scheme,
            image_format=form,
            progress=lambda _done, _total: watch.beat(),
        )
        if config.dims == 3 and (flat := [e.pair for e in survey.pairs if e.pair.slice is None]):
            raise UsageError(
                f"--dims 3 needs volumes, and {flat[0].image} is one image. Drop the flag."
            )
        if bundle is not None and survey.scheme.num_classes != bundle.labels.num_classes:
            raise UsageError(
                f"The masks have {survey.scheme}, and the model has {bundle.labels.num_classes}. "
                "Check --classes and --binary, or set initial_weights to train for other classes."
            )
        return survey


def _read(stored: bytes) -> dict[str, Any]:
    """Returns the stored document, or nothing if it is absent or damaged."""
    try:
        document = dict(json.loads(stored))
    except (ValueError, TypeError, RecursionError):
        return {}
    if document.get("version") != 1:
        raise UsageError("This run was written by a newer tfrobust. Upgrade to go on with it.")
    return {"implied": implied_settings(document["basis"]["scheme"]), **document}


def _is_copy(survey: DatasetSummary, bundle: Bundle) -> bool:
    """Returns whether these are the masks of the bundle's run, wherever they lie now."""
    rows = (_read(read_run_file(bundle, "data.json")).get("survey") or {}).get("pairs", ())
    stored = {(row["name"], row["slice"]): dict(row["class_pixels"]) for row in rows}
    found = {(each.pair.name, each.pair.slice): each.class_pixels for each in survey.pairs}
    return {stored[key] == found[key] for key in stored.keys() & found.keys()} == {True}


def _split_options(
    options: SplitOptions, config: LearnerConfig, earlier: Mapping[str, Any], bundle: Bundle | None
) -> SplitOptions:
    """Returns how to hold out, so that no pair that a model has learned from comes to score it."""
    if not earlier and bundle is not None and is_same_data(bundle, config):
        trained = settings_of_run(bundle)
        if all(trained.get(key) == getattr(config, key) for key in SPLIT_KEYS):
            earlier = _read(read_run_file(bundle, "data.json"))
            # Runs before version 3, whose bundles have no `data`, divided copies.
            options = dataclasses.replace(options, joins_copies=bundle.data is not None)
    survey = earlier.get("survey")
    rows = [*survey["pairs"], *survey["rejected"]] if survey and survey["held_out"] else []
    settled = {(row["name"], row["slice"]): row["split"] for row in rows}
    return dataclasses.replace(options, settled=settled)


def _scheme_for(trained: LabelScheme, config: LearnerConfig) -> LabelScheme | None:
    """Returns how to read masks for a trained model, or `None` where the user has said how."""
    if config.classes or (config.binary and not trained.binary):
        return None
    return trained if config.ignore_label is None else trained.ignoring(config.ignore_label)


def _profile_of_survey(survey: DatasetSummary) -> DataProfile:
    pixels = class_pixels(survey.split("train"), survey.scheme.num_classes).sum(axis=0)
    return DataProfile(
        scheme=survey.scheme,
        image_format=survey.image_format,
        mean=list(survey.mean),
        std=list(survey.std),
        class_pixels=pixels.tolist(),
    )


def _profile_of_dataset(
    datasets: Mapping[str, tf.data.Dataset],
    config: LearnerConfig,
    class_names: Sequence[str] | None,
    bundle: Bundle | None,
) -> DataProfile:
    """Measures the first batches of the first data set. Training will name those that fail."""
    if class_names is not None:
        if isinstance(config.ignore_label, str):
            raise UsageError("Data sets hold class numbers. Give ignore_label one, not a colour.")
        ignored = () if config.ignore_label is None else (config.ignore_label,)
        labels = tuple(range(len(class_names)))
        scheme = LabelScheme(names=tuple(class_names), labels=labels, ignored=ignored)
    elif bundle is not None:
        scheme = dataclasses.replace(bundle.labels, ignored=())
    else:
        raise UsageError("Data sets do not name their classes. Pass class_names=[...] as well.")
    pixels, counts = [], np.zeros(scheme.num_classes, np.int64)
    batches = iter(next(iter(datasets.values())))
    for _ in range(_BATCHES_MEASURED):
        with contextlib.suppress(tf.errors.OpError, StopIteration):
            images, masks = (np.asarray(each) for each in next(batches)[:2])
            values = images[:, ::3, ::3].reshape(-1, images.shape[-1])
            pixels.append(values[np.isfinite(values).all(axis=1)])
            known = masks[(masks >= 0) & (masks < len(counts))].astype(np.intp)
            counts += np.bincount(known, minlength=len(counts))
    if not sum(map(len, pixels)):
        raise UsageError(f"None of the first {_BATCHES_MEASURED} batches can be read. Try one.")
    values = np.concatenate(pixels)
    return DataProfile(
        scheme=scheme,
        image_format=bundle.image_format if bundle else ImageFormat(channels=values.shape[1]),
        mean=values.mean(axis=0, dtype=np.float64).tolist(),
        std=values.std(axis=0, dtype=np.float64).tolist(),
        class_pixels=counts.tolist(),
    )


def check_dataset(dataset: object, name: str) -> None:
    """Refuses what is not a finite data set of batches of images and masks."""
    if not isinstance(dataset, tf.data.Dataset):
        raise UsageError(f"{name} is a {type(dataset).__name__}. Give a tf.data.Dataset.")
    spec = dataset.element_spec
    if not (isinstance(spec, tuple) and len(spec) > 1 and spec[0].shape.rank in (4, None)):
        raise UsageError(f"{name} gives {spec}. It must give batches of (images, masks).")
    if dataset.cardinality() == tf.data.INFINITE_CARDINALITY:
        raise UsageError(f"{name} never ends. Drop its repeat(), or take() one epoch's batches.")
