"""Enters how each step ended in the epoch's counts, and tells the accountant."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from tfrobust.core.training.batches import Batch
from tfrobust.core.training.history import EpochCounts
from tfrobust.faults import Account, Fault


@dataclasses.dataclass
class StepInput:
    """One step to take.

    Attributes:
        batch: This worker's samples, of which there may be none.
        step: Its number within the epoch.
        slots: How many rows the batch had as it was read.
        samples: How many that were on all workers.
        places: Which of those rows the batch still has, if some were left out.
    """

    batch: Batch
    step: int
    slots: int
    samples: int
    places: list[int] | None = None

    def without(self, rows: Collection[int]) -> StepInput:
        """Returns the step without some `rows` of its batch."""
        if not rows:
            return self
        kept, places = np.setdiff1d(range(self.batch.size), list(rows)).tolist(), self.places
        places = kept if places is None else [places[row] for row in kept]
        return dataclasses.replace(self, batch=self.batch.take(kept), places=places)


class StepCounter:
    """The outcomes of the steps.

    Attributes:
        counts: Those of the epoch under way.
        logs: The logs of its last good step.
        last_good: That step, or the last of an earlier epoch.
        has_passed: Whether there is such a step, be it from before a resume.
        model_failures: The steps since then that have failed through the model's fault.
    """

    def __init__(self, account: Account) -> None:
        self.counts = EpochCounts(0)
        self.logs: dict[str, Any] = {}
        self.last_good: StepInput | None = None
        self.has_passed = False
        self.model_failures: list[Fault] = []
        self._account = account

    def passed(self, work: StepInput, samples: int, logs: dict[str, Any] | None) -> None:
        """Counts a step that trained on `samples` of its samples."""
        self.counts.steps += 1
        self.counts.samples += samples
        self.counts.dropped_samples += work.samples - samples
        self.logs = self.logs if logs is None else logs
        self.last_good, self.has_passed, self.model_failures = work, True, []
        self._account.accountant.step_passed()
        self._account.clear(lambda: work.batch.samples)

    def lost(self, work: StepInput) -> None:
        """Counts a step that trained on nothing."""
        self.counts.skipped_steps += 1
        self.counts.dropped_samples += work.samples

    def failed(self, work: StepInput, fault: Fault, *, is_models: bool) -> None:
        """Counts a step for which no sample is to blame, against the limit on steps."""
        self.lost(work)
        self.model_failures = [*self.model_failures, fault] if is_models else []
        self._account.accountant.step_failed(fault)

    def start_over(self) -> None:
        """Forgets what the steps have shown of the model, after it has gone back."""
        self.last_good, self.has_passed, self.model_failures = None, False, []

    def get_state(self) -> dict[str, Any]:
        """Returns what the steps have shown of the model, as JSON values."""
        failures = [each.to_dict() for each in self.model_failures]
        return {"has_passed": self.has_passed, "model_failures": failures}

    def set_state(self, state: Mapping[str, Any]) -> None:
        """Takes back what `get_state` returned."""
        self.has_passed = state.get("has_passed", False)
        self.model_failures = list(map(Fault.from_dict, state.get("model_failures", ())))
