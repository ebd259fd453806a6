"""Gathers what the rules need, and decides which of them apply to a job."""

from __future__ import annotations

import dataclasses

import tensorflow as tf

from tfrobust.core.liveness import watch
from tfrobust.faults import say
from tfrobust.segmentation.inputs.volumes import cases_of
from tfrobust.segmentation.learner import folders
from tfrobust.segmentation.learner.config import LearnerConfig
from tfrobust.segmentation.learner.data import Data
from tfrobust.segmentation.learner.own_parts import OwnParts
from tfrobust.segmentation.learner.planning import rules, volume_rules
from tfrobust.segmentation.learner.planning.facts import measure_data
from tfrobust.segmentation.learner.planning.machine import measure_machine
from tfrobust.segmentation.learner.planning.plan import AUGMENTATION_KEYS, Choice, Plan, open_keys
from tfrobust.segmentation.networks.encoders.dinov2 import DINOV2
from tfrobust.segmentation.networks.encoders.pretrained import IMAGENET, download
from tfrobust.segmentation.networks.encoders.resnet import RESNETS
from tfrobust.segmentation.networks.scaling import own_scaling

_NO_AUGMENTATION = dict(zip(AUGMENTATION_KEYS, (False, False, 0.0, (1.0, 1.0), 0.0), strict=True))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Planner:
    """Plans one job.

    Attributes:
        given: The user's settings.
        own: The user's parts.
        trains_on_folder: Whether there is a survey of the training data to plan from.
    """

    given: LearnerConfig
    own: OwnParts
    trains_on_folder: bool

    @property
    def keys(self) -> tuple[str, ...]:
        """The settings that the plan may choose."""
        augmentation = AUGMENTATION_KEYS if self.own.augment else ()
        if self.own.model is not None:
            return ("standardize", *augmentation)
        return (open_keys(self.given) if self.trains_on_folder else ()) or augmentation

    def plan(self, data: Data, strategy: tf.distribute.Strategy) -> Plan:
        """Returns a new plan."""
        plan = (
            self._surveyed(data, strategy) if "model" in self.keys else Plan("for your own parts")
        )
        choices = {choice.topic: choice for choice in plan.choices}
        if self.own.augment is not None:
            choices["augmentation"] = Choice("augmentation", _NO_AUGMENTATION, "augment is yours")
            choices.pop("prediction", None)
        channels = data.profile.image_format.channels
        if self.own.model is not None and (step := own_scaling(self.own.model, channels)):
            reason = f"the model scales its own input, in {step}"
            choices["scaling"] = Choice("scaling", {"standardize": False}, reason)
            if self.given.standardize and "standardize" in self.given.model_fields_set:
                say(f"warning: {reason}, and standardize scales it too. Set standardize = false.")
        for topic, part in ("loss", self.own.loss), ("rate", self.own.optimizer):
            if part is not None:
                choices.pop(topic, None)
        return Plan(plan.basis, tuple(choices.values()))

    def _surveyed(self, data: Data, strategy: tf.distribute.Strategy) -> Plan:
        data.require("train")
        assert data.loader is not None
        facts = measure_data(data.loader.survey, folders.limits_of(self.given))
        machine = measure_machine(strategy, is_timed=self.given.minutes is not None)
        if self.given.dims == 3:
            return volume_rules.plan(facts, cases_of(data.pairs("train")), machine, self.given)
        return rules.plan(facts, machine, self.given, self._why_no_weights)

    def _why_no_weights(self, encoder: str) -> str | None:
        if self.given.encoder_weights == "none":
            return "encoder_weights is none"
        repository = (RESNETS | DINOV2)[encoder].repository
        if encoder in DINOV2 and self.given.encoder_weights != IMAGENET:
            return "encoder_weights is a file"
        if self.given.encoder_weights == IMAGENET:
            try:
                with watch.may_be_slow():
                    download(repository)
            except ValueError:
                return (
                    f"there is no network to download {repository} from (give "
                    "its model.safetensors as encoder_weights to use it)"
                )
        return None
