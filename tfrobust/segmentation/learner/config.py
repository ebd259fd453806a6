"""The settings of one segmentation job. Nothing here loads TensorFlow."""

from __future__ import annotations

import difflib
import itertools
import os
import re
from typing import Annotated, Any, Literal

import pydantic
from pydantic import BeforeValidator, Field

from tfrobust.core.storage import is_remote, local_copy
from tfrobust.faults import FaultPolicy, UsageError
from tfrobust.segmentation.data import SplitOptions
from tfrobust.segmentation.data.data_options import PLACE_KEYS, SPLIT_KEYS
from tfrobust.segmentation.data.layouts.discovery import NO_LISTS
from tfrobust.segmentation.data.options import as_label
from tfrobust.segmentation.learner import toml_file

DEFAULT_EPOCHS = 30
STARTED_VARIABLE = "TFROBUST_STARTED"  # When the command began, from which `minutes` count.
LENGTH_KEYS = ("epochs", "minutes", "steps")
POLICY_KEYS = ("max_fault_fraction", "isolate", "spike_factor", "max_rewinds", "outage_seconds")
PATH_KEYS = (*PLACE_KEYS, "out", "classes", "exclude", "initial_weights", "encoder_weights")

_WEIGHTS_BY_NAME = ("imagenet", "none")


def _as_location(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _not_a_switch(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("give a number")
    return value


def _as_off(value: Any) -> Any:
    """TOML has no null."""
    return None if value is False or str(value).lower() == "none" else value


def _as_size(value: Any) -> Any:
    if isinstance(value, str):
        if not re.fullmatch(r"\s*\d+\s*([xX\u00d7,]\s*\d+\s*)?", value):
            raise ValueError("give a height and a width, such as 360x480")
        sides = [int(side) for side in re.findall(r"\d+", value)]
        return sides[0], sides[-1]
    return (value, value) if isinstance(value, int) else value


def _as_weights(value: Any) -> Any:
    if isinstance(value, str) and value not in ("auto", "none"):
        raise ValueError('give "auto", "none" or a list of one number for each class')
    return value


Location = Annotated[str, BeforeValidator(_as_location), Field(min_length=1)]
Whole = Annotated[int, BeforeValidator(_not_a_switch)]
Number = Annotated[float, BeforeValidator(_not_a_switch), Field(allow_inf_nan=False)]
Count = Annotated[Whole, Field(ge=1)]
Positive = Annotated[Number, Field(gt=0)]
Share = Annotated[Number, Field(ge=0, lt=1)]
Size = Annotated[tuple[Count, Count], BeforeValidator(_as_size)]
Label = Annotated[int | str, BeforeValidator(as_label), BeforeValidator(_not_a_switch)]
Weights = Annotated[Literal["auto", "none"] | tuple[Number, ...], BeforeValidator(_as_weights)]


class LearnerConfig(pydantic.BaseModel):
    """Everything that decides a run. `docs/reference/configuration.md` describes each key.

    ```python
    config = LearnerConfig(data="samples/nuclei", out="runs/nuclei", minutes=2)
    config = LearnerConfig.from_toml("pipelines/nuclei.toml").replace(epochs=5)
    ```

    Raises:
        UsageError: For a wrong value, or for an unknown key, with the nearest valid one.
    """

    model_config = pydantic.ConfigDict(frozen=True, extra="forbid")

    data: Location | None = None
    images: Location | None = None
    masks: Location | None = None
    val_images: Location | None = None
    val_masks: Location | None = None
    test_images: Location | None = None
    test_masks: Location | None = None
    splits: Location | None = None
    regions: Location | None = None
    val_fraction: Number | None = None
    group_by: str | None = None
    fold: str | None = None
    exclude: Location | None = None
    out: Location | None = None

    classes: Location | None = None
    ignore_label: Label | None = None
    binary: bool = False
    mask_suffix: str | None = None
    label_field: str | None = None
    task: Literal["semantic", "multilabel", "objects"] | None = None
    dims: Literal[2, 3] = 2
    max_pixels: Count | None = None

    model: str = "unet"
    encoder: str | None = None
    encoder_weights: Location = "imagenet"
    frozen_levels: Annotated[Whole, Field(ge=0)] = 0
    filters: Count = 16
    depth: Count | None = None
    flat_levels: Annotated[Whole, Field(ge=0)] = 0
    dropout: Share = 0.1
    initial_weights: Location | None = None
    logits_output: str | int | None = None
    standardize: bool = True
    average_flips: bool = False

    epochs: Count | None = None
    minutes: Positive | None = None
    steps: Count | None = None
    batch_size: Count = 8
    loss: str = "cross_entropy+dice"
    class_weights: Weights = "auto"
    class_balance: Annotated[Number, Field(ge=0, le=1)] = 0.25
    optimizer: Literal["adamw", "sgd"] = "adamw"
    learning_rate: Positive | None = None
    weight_decay: Annotated[Number, Field(ge=0)] = 0.01
    schedule: Literal["cosine", "linear", "step", "constant"] = "cosine"
    schedule_by: Literal["step", "epoch"] = "step"
    warmup: Share = 0.05
    validate_every: Count | None = None

    resize: Size | None = None
    resize_from: Size | None = None
    crop_size: Size | None = None
    spacing: tuple[Positive, Positive, Positive] | None = None
    patch_size: tuple[Count, Count, Count] | None = None
    crops_per_image: Count | None = None
    rare_class_share: Share = 0.25
    flip_horizontal: bool = True
    flip_vertical: bool = False
    rotation: Annotated[Number, Field(ge=0, le=180)] = 0.0
    scale: tuple[Positive, Positive] = (0.8, 1.25)
    colour: Share = 0.15
    cache_megabytes: Annotated[Whole, Field(ge=0)] = 1024
    tile_size: Count | None = None

    seed: Annotated[Whole, Field(ge=0, lt=2**32)] = 0
    deterministic: bool = False
    max_fault_fraction: Annotated[Number, Field(ge=0, le=1)] = 0.25
    isolate: bool = True
    spike_factor: Annotated[Annotated[Number, Field(gt=1)] | None, BeforeValidator(_as_off)] = 100
    max_rewinds: Annotated[Whole, Field(ge=0)] = 3
    outage_seconds: Annotated[Number, Field(ge=0)] = 600
    checkpoint_every: Count | None = None
    strategy: Literal["auto", "one", "mirrored", "multi-worker", "tpu"] = "auto"
    precision: Literal["auto", "float32", "float16", "bfloat16"] = "auto"
    onednn: bool | None = None
    workers: Count = 1
    max_restarts: Annotated[Whole, Field(ge=0)] | None = None

    def __init__(self, **settings: Any) -> None:
        try:
            super().__init__(**settings)
        except pydantic.ValidationError as error:
            raise UsageError(_explain(error, settings)) from None
        if problem := self._conflict():
            raise UsageError(problem)
        (self.replace(fold=f"1/{self.folds}") if self.folds else self).split_options()

    @classmethod
    def from_toml(cls, path: str | os.PathLike[str]) -> LearnerConfig:
        """Reads a file or URL. Relative paths in it start from the working folder, as flags do."""
        return cls.from_settings(toml_file.read(local_copy(path)), origin=os.fspath(path))

    @classmethod
    def from_settings(cls, settings: dict[str, Any], *, origin: str) -> LearnerConfig:
        """Reads what `to_settings` returned. Errors name `origin`."""
        settings = dict(settings)
        version = settings.pop("version", 1)
        if str(version) not in ("1", "1.0"):
            raise UsageError(
                f"{origin} has version {version!r}, and this tfrobust reads version 1. Upgrade it."
            )
        try:
            return cls(**settings)
        except UsageError as error:
            raise UsageError(f"{origin}: {error}") from None

    def to_settings(self) -> dict[str, Any]:
        """Returns the document that `config.toml` holds."""
        off = {} if self.spike_factor else {"spike_factor": "none"}
        values = (self.model_dump(exclude_none=True) | off).items()
        return {"version": 1, **{k: list(v) if isinstance(v, tuple) else v for k, v in values}}

    def replace(self, **changes: Any) -> LearnerConfig:
        """Returns a checked copy. A new length, size or data takes the place of the old."""
        settings = self.model_dump(exclude_unset=True)
        if any(changes.get(key) is not None for key in LENGTH_KEYS):
            settings = {key: settings[key] for key in settings.keys() - set(LENGTH_KEYS)}
        for given, replaced in itertools.permutations((("data",), ("images", "masks"))):
            new = {key: changes[key] for key in given if changes.get(key) is not None}
            if not all(_is_within_data(k, v, settings.get("data")) for k, v in new.items()):
                settings = {key: settings[key] for key in settings.keys() - set(replaced)}
        if "resize" in changes and LearnerConfig(resize=changes["resize"]).resize != self.resize:
            settings.pop("resize_from", None)
        return LearnerConfig(**{**settings, **changes})

    @property
    def folds(self) -> int:
        """The N of `fold = "all/N"`, or 0 if this is one run."""
        found = re.fullmatch(r"(?i)\s*all\s*/\s*(\d{1,9})\s*", self.fold or "")
        return int(found[1]) if found else 0

    def policy(self) -> FaultPolicy:
        """Returns what the run does about faults."""
        return FaultPolicy(**{key: getattr(self, key) for key in POLICY_KEYS})

    def split_options(self) -> SplitOptions:
        """Returns how the validation split is made."""
        return SplitOptions(**{key: getattr(self, key) for key in SPLIT_KEYS})

    def with_absolute_paths(self) -> LearnerConfig:
        """Returns a copy that means the same from any working folder."""
        paths = {key: path for key in PATH_KEYS if (path := getattr(self, key)) is not None}
        if self.encoder_weights in _WEIGHTS_BY_NAME:
            del paths["encoder_weights"]
        local = {
            key: path
            for key, path in paths.items()
            if not is_remote(path) and not _is_within_data(key, path, self.data or self.images)
        }
        absolute = {key: os.path.abspath(os.path.expanduser(path)) for key, path in local.items()}
        return LearnerConfig(**self.model_dump(exclude_unset=True) | absolute)

    def _conflict(self) -> str | None:
        if len(lengths := [key for key in LENGTH_KEYS if getattr(self, key) is not None]) > 1:
            return f"Both {lengths[0]} and {lengths[1]} are set. Give one of them."
        if self.dims == 3 and (
            flat := [k for k in ("encoder", "resize", "crop_size") if getattr(self, k)]
        ):
            return (
                f"{flat[0]} is for --dims 2. For volumes, set spacing and patch_size, or neither."
            )
        if self.dims == 3 and self.task == "objects":
            return "--task objects finds objects in each slice. Drop --dims 3."
        if (self.val_images is None) != (self.val_masks is None):
            return "Give --val-images and --val-masks together."
        if (self.test_images is None) != (self.test_masks is None):
            return "Give --test-images and --test-masks together."
        if self.scale[0] > self.scale[1]:
            return f"scale is {list(self.scale)}. Give the lesser number first."
        if self.workers > 1 and self.strategy not in ("auto", "multi-worker"):
            return f"--workers starts a cluster, which --strategy {self.strategy} cannot use."
        return None


def _is_within_data(key: str, path: Any, data: str | None) -> bool:
    """Returns whether a setting is looked up in the data set, and not in the working folder."""
    if key not in ("masks", "regions", "splits"):
        return False
    if key == "splits" and path == NO_LISTS:
        return True
    path = os.path.expanduser(path)
    return bool(data) and not (is_remote(path) or os.path.isabs(path) or os.path.exists(path))


def _explain(error: pydantic.ValidationError, settings: dict[str, Any]) -> str:
    problems = error.errors()
    unknown = [each for each in problems if each["type"] == "extra_forbidden"]
    problem = (unknown or problems)[0]
    key = str(problem["loc"][0])
    value = settings[key]
    if isinstance(value, dict):
        return f"There is no section [{key}]. Put its keys at the top of the file."
    if unknown:
        typed, valid = key.lower().replace("-", "_"), list(LearnerConfig.model_fields)
        nearest = difflib.get_close_matches(_ALIASES.get(typed, typed), valid, 1, cutoff=0)
        return f"There is no key {key!r}. The nearest is {nearest[0]!r}."
    if problem["type"] in ("missing", "too_long", "tuple_type"):
        count = "three" if key in ("spacing", "patch_size") else "two"
        return f"{key} is {value!r}. Give {count} numbers."
    if key == "class_weights" and not isinstance(value, str):
        return f"{key} is {value!r}. Give a list of one number for each class."
    if isinstance(cause := problem.get("ctx", {}).get("error"), UsageError):
        return str(cause)
    advice = re.sub(r"^(Input|String) should", "It should", problem["msg"])
    advice = advice.removeprefix("Value error, ").partition(", unable to")[0]
    return f"{key} is {value!r}. {advice[0].upper()}{advice[1:]}."


_ALIASES = {"lr": "learning_rate", "output": "out", "backbone": "encoder", "ignore": "ignore_label"}
