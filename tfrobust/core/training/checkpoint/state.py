"""The whole state of a run at one step, and the parts that it is taken from."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

import keras

from tfrobust.core.training.adapters.epoch_iterator import EpochIterator, Mark
from tfrobust.core.training.checkpoint import callback_state, values
from tfrobust.core.training.distribute.cluster import Cluster
from tfrobust.core.training.evaluator import Evaluator
from tfrobust.core.training.lowered_rate import RateFactor
from tfrobust.core.training.progress import Progress
from tfrobust.core.training.step.trainer import Trainer
from tfrobust.faults import Accountant

# `progress`, `callbacks` and `learned` are the same on all workers, and `own` is this worker's.
State = dict[str, Any]


@dataclasses.dataclass(kw_only=True)
class RunState:
    """The parts of a run that have state.

    Attributes:
        mark: Where the input stood after the last step. It is read further than that.
        validation_mark: Where the validation input stood after its last whole pass.
    """

    model: keras.Model
    cluster: Cluster
    accountant: Accountant
    trainer: Trainer
    rate: RateFactor
    batches: EpochIterator
    evaluator: Evaluator | None
    callbacks: callback_state.Callbacks
    progress: Progress = dataclasses.field(default_factory=lambda: Progress(epoch=0))
    mark: Mark | None = None
    validation_mark: Mark | None = None

    def capture(self) -> State:
        """Returns the state, less the faults, which stay known when a run goes back."""
        train_step = self.trainer.train_step
        learned, local = values.values_of(self.model, train_step.variables)
        own = {
            "variables": local,
            "rate_factor": self.rate.value,
            "position": self.batches.position(self.mark),
            "validation_position": self.evaluator
            and self.evaluator.batches.position(self.validation_mark),
            **train_step.get_state(),
        }
        return {
            "progress": {**self.progress.to_dict(), "logs": self.trainer.step_counter.logs},
            "callbacks": callback_state.states_of(self.callbacks),
            "learned": learned,
            "own": own,
        }

    def faults(self) -> dict[str, Any]:
        """Returns what is known of faults and bad samples."""
        return {
            "accountant": self.accountant.get_state(),
            "recovery": self.trainer.recovery.get_state(),
        }

    def set_faults(self, state: Mapping[str, Any]) -> None:
        """Takes back what `faults` returned."""
        self.accountant.set_state(state["accountant"])
        if "recovery" in state:
            self.trainer.recovery.set_state(state["recovery"])

    def assign(self, state: State) -> bool:
        """Sets every variable as in `state`. Returns whether the same are trained as then."""
        stored = state["learned"] | state["own"]["variables"]
        return values.assign(self.model, self.trainer.train_step.variables, stored)
