"""A plan, and which settings it may choose. Nothing here loads TensorFlow."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Collection, Mapping
from typing import Any

from tfrobust.faults import printable
from tfrobust.segmentation.learner.config import LearnerConfig

# Whoever sets one of these has chosen a model, and gets the fixed defaults for all the rest.
MODEL_KEYS = ("model", "encoder", "filters", "depth", "frozen_levels", "initial_weights")
AUGMENTATION_KEYS = ("flip_horizontal", "flip_vertical", "rotation", "scale", "colour")
TOPICS = {
    "model": ("model", "filters", "depth", "flat_levels"),
    "encoder": ("encoder", "frozen_levels"),
    "resolution": ("resize", "resize_from", "spacing"),
    "crop": ("crop_size", "patch_size"),
    "batch": ("batch_size",),
    "augmentation": AUGMENTATION_KEYS,
    "loss": ("loss", "class_balance"),
    "rate": ("learning_rate",),
    "prediction": ("average_flips",),
    "precision": ("precision",),
    "scaling": ("standardize",),
}
VOLUME_KEYS = ("flat_levels", "spacing", "patch_size")
SURVEYED_KEYS = tuple(
    key for keys in TOPICS.values() for key in keys if key not in ("standardize", *VOLUME_KEYS)
)
FOUNDATION = "dinov2_small"
HEADING = "Plan: "


@dataclasses.dataclass(frozen=True)
class Choice:
    """The settings of one of `TOPICS`, and why."""

    topic: str
    settings: Mapping[str, Any]
    reason: str


@dataclasses.dataclass(frozen=True)
class Plan:
    """The choices for one run, and in `basis` what they rest on."""

    basis: str = ""
    choices: tuple[Choice, ...] = ()

    @classmethod
    def of(cls, config: LearnerConfig, keys: Collection[str], basis: str) -> Plan:
        """Returns the values that `config` has for `keys`, as a plan without reasons."""
        keys = set(keys) - (set() if config.resize_from else {"resize_from"})
        choices = (
            Choice(topic, {key: getattr(config, key) for key in own if key in keys}, "")
            for topic, own in TOPICS.items()
        )
        return cls(basis, tuple(choice for choice in choices if choice.settings))

    @classmethod
    def from_bytes(cls, message: bytes) -> Plan:
        """Reads what `to_bytes` returned."""
        basis, choices = json.loads(message)
        return cls(basis, tuple(Choice(*each) for each in choices))

    def to_bytes(self) -> bytes:
        """Returns the plan as a message to other workers."""
        return json.dumps(dataclasses.astuple(self)).encode()

    def applied_to(self, config: LearnerConfig) -> LearnerConfig:
        """Returns `config` with the plan's value for each key that it does not set."""
        chosen = {key: value for each in self.choices for key, value in each.settings.items()}
        return LearnerConfig(**chosen | config.model_dump(exclude_unset=True))

    def lines(self, given: LearnerConfig) -> list[str]:
        """Returns the plan in words. Where `given` sets a key, that value is shown as kept."""
        lines = [HEADING + self.basis] if self.choices else []
        for choice in self.choices:
            kept = given.model_fields_set.intersection(choice.settings)
            values = (
                _shown(key, getattr(given, key)) + " (yours)" if key in kept else _shown(key, value)
                for key, value in choice.settings.items()
            )
            reason = choice.reason if len(kept) < len(choice.settings) else ""
            lines.append(f"  {choice.topic:<13}{', '.join(values)}" + (reason and f": {reason}"))
        return [printable(line) for line in lines]


def open_keys(config: LearnerConfig) -> tuple[str, ...]:
    """Returns the keys that a plan chooses for a model of the zoo, trained on a folder."""
    if config.dims == 3:
        flat = ("encoder", "frozen_levels", "resize", "resize_from", "crop_size")
        return (*(key for key in SURVEYED_KEYS if key not in flat), *VOLUME_KEYS)
    if config.encoder == FOUNDATION:  # Its features can be kept only under a plan that suits them.
        return SURVEYED_KEYS
    return () if config.model_fields_set.intersection(MODEL_KEYS) else SURVEYED_KEYS


def _shown(key: str, value: Any) -> str:
    return f"no {key}" if value is None else f"{key}={json.dumps(value, separators=(',', ':'))}"
