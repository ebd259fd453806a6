"""Takes one step with care: if it fails, finds out what is to blame, and trains on the rest."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Mapping
from typing import Any

from tfrobust.core.training.adapters.adapter import Adapter
from tfrobust.core.training.batches import Batch
from tfrobust.core.training.step.diagnosis import holds_non_finite
from tfrobust.core.training.step.failure import StepFailed
from tfrobust.core.training.step.isolation import BadRowSearch
from tfrobust.core.training.step.quarantine import Quarantine, QuarantinedSample
from tfrobust.core.training.step.step_counter import StepCounter, StepInput
from tfrobust.core.training.step.train_step import PeerFailed, TrainStep
from tfrobust.faults import Fault, TooManyFaults, files_of

_LASTING = 8  # So many steps in a row that spike as a whole are a new level.
_QUIET_STEPS = 128  # A level that changes again within so many steps is still the same change.


class Recovery:
    """Blames a sample, a step or the model, each only on evidence. All workers call it alike.

    The model is at fault if the last good batch now fails too. Otherwise a sample is, if it fails
    on its own and its batch passes without it. What is left is the step's.
    """

    def __init__(self, train_step: TrainStep, adapter: Adapter, step_counter: StepCounter) -> None:
        self.quarantine = Quarantine(has_stable_ids=adapter.has_stable_ids)
        self._train_step, self._step_counter = train_step, step_counter
        self._account, self._accountant = adapter.account, adapter.account.accountant
        self._locate = adapter.locate
        self._cluster = train_step.replicas.cluster
        self._held: list[tuple[StepInput, StepFailed]] = []
        self._spikes_in_a_row = 0
        self._has_changed_level = False

    @property
    def is_holding(self) -> bool:
        """Whether steps have spiked, and it is not yet known if that will last."""
        return bool(self._held)

    @property
    def is_wary(self) -> bool:
        """Whether the last step has spiked."""
        return bool(self._spikes_in_a_row)

    def screen(self, work: StepInput) -> StepInput:
        """Returns `work` without the samples that are known to be bad."""
        batch, copies = self.quarantine.screen(work.batch)
        if not self.quarantine.has_stable_ids and self._cluster.any(bool(copies)):
            self._blame(work, copies)
        return work if batch is work.batch else dataclasses.replace(work, batch=batch)

    def step(self, work: StepInput, failure: StepFailed | None = None) -> None:
        """Trains on as much of `work` as is sound. It may be known to end in `failure`."""
        self._train_step.calibrate(work.batch, work.slots)
        failure = failure or self._commit(work, work.batch)
        if failure is None:
            return
        if failure.is_of_whole_batch:
            self._skip(work, failure)
            return
        control = self._control_failure()
        has_run_away = self._cluster.any(self._train_step.spikes.has_run_away)
        if failure.code == "spike" and control == "spike":
            self._accept([(work, failure)], is_of_data=False)
        elif not (control or has_run_away) and self._isolate(work, failure, may_be_most=False):
            pass
        elif failure.code == "spike":
            self._hold(work, failure)
        else:
            is_untried = self._step_counter.last_good is None and failure.blames_model
            is_models = control in ("spike", "non_finite") or has_run_away or is_untried
            self._skip(work, failure, is_models=is_models and failure.code == "non_finite")

    def end_epoch(self) -> None:
        """Settles the steps that are held. If the epoch has had no others, they are a new level."""
        if self._held and not self._step_counter.counts.steps:
            self._accept(self._held, is_of_data=True)
        self.flush()
        self.quarantine.begin_epoch()

    def flush(self) -> None:
        """Settles the steps that are held, as spikes that did not last."""
        held, self._held, streak = self._held, [], self._spikes_in_a_row
        for work, failure in held:
            if not self._isolate(work, failure, may_be_most=True):
                self._skip(work, failure)
        self._spikes_in_a_row = streak

    def get_state(self) -> dict[str, Any]:
        """Returns the known culprits and the course of the spikes. No step may be held."""
        course = [self._spikes_in_a_row, self._has_changed_level]
        return {"quarantine": self.quarantine.get_state(), "course": course}

    def set_state(self, state: Mapping[str, Any]) -> None:
        """Takes back what `get_state` returned."""
        self.quarantine.set_state(state["quarantine"])
        self._spikes_in_a_row, self._has_changed_level = state["course"]

    def _commit(self, work: StepInput, batch: Batch) -> StepFailed | None:
        train_step = self._train_step
        try:
            logs, samples = train_step.commit(batch, work.slots)
        except StepFailed as failure:
            return failure
        if not samples:
            self._step_counter.lost(work)
            return None
        self._step_counter.passed(dataclasses.replace(work, batch=batch), samples, logs)
        self._spikes_in_a_row = 0
        self.flush()
        return None

    def _control_failure(self) -> str | None:
        """Returns the code with which the last good batch fails now, on any worker."""
        control, train_step = self._step_counter.last_good, self._train_step
        failure = None
        if control is not None and control.batch.size:
            strictness = (train_step.spikes.factor or 1) ** 0.5
            failure = train_step.trial(control.batch, control.slots, strictness=strictness)
        codes = self._cluster.gather_bytes(failure.code.encode() if failure else b"")
        return next((code.decode() for code in codes if code), None)

    def _isolate(self, work: StepInput, failure: StepFailed, *, may_be_most: bool) -> bool:
        """Returns whether some samples were to blame. The rest has then been trained on."""
        if not self._accountant.policy.isolate:
            return False
        batch, train_step, cluster = work.batch, self._train_step, self._cluster
        search = BadRowSearch(
            batch, lambda rows: train_step.trial(rows, work.slots), self.quarantine.suspects(batch)
        )

        def fails_here() -> bool:
            rest = batch.take(search.rest)
            return cluster.size == 1 or bool(rest.size and train_step.trial(rest, work.slots))

        while cluster.any(fails_here() and search.find_more()):
            bad, size = map(
                sum, zip(*cluster.gather(len(search.culprits), batch.size), strict=True)
            )
            if failure.code == "spike" and 2 * bad > size and not may_be_most:
                return False
            if bad == size and not (size == 1 and self._is_sound_without(batch)):
                return False
            if self._commit_rest(work, search):
                return True
        if train_step.needs_full_batches or not cluster.any(len(search.rest) < work.slots):
            return False
        train_step.needs_full_batches = True  # Perhaps the rest fails only for being fewer.
        train_step.needs_full_batches = self._commit_rest(work, search)
        return train_step.needs_full_batches

    def _is_sound_without(self, sample: Batch) -> bool:
        """Returns whether the model can be trusted, where no other row can show it."""
        return self._step_counter.last_good is not None or self._cluster.any(
            holds_non_finite(sample.data)
        )

    def _commit_rest(self, work: StepInput, search: BadRowSearch) -> bool:
        batch = work.batch
        if self._commit(work, batch.take(search.rest)) is not None:
            return False
        rows = sorted(search.culprits)
        culprits = {}
        for row, digest in zip(rows, batch.digests(rows), strict=True):
            failure = search.culprits[row]
            fault = Fault(code=failure.code, stage="step", message=failure.message)
            held_nan = holds_non_finite(batch.take([row]).data)
            culprits[row] = QuarantinedSample(batch.samples[row], digest, fault, held_nan)
        self._blame(work, culprits)
        return True

    def _blame(self, work: StepInput, culprits: Mapping[int, QuarantinedSample]) -> None:
        stop = None
        try:
            for row, culprit in culprits.items():
                fault = dataclasses.replace(culprit.fault, step=work.step)
                sample = self._locate(culprit.sample, work.batch.take([row]))
                self._account.blame(sample, fault, work.batch.start + row)
        except TooManyFaults as error:
            stop = error
        self._cluster.share_faults(self._accountant, stop)
        self.quarantine.add(culprits.values())
        if self._account.is_shared:  # Another worker may be given the sample next time.
            message = json.dumps([each.to_json() for each in culprits.values()]).encode()
            for index, other in enumerate(self._cluster.gather_bytes(message)):
                if index != self._cluster.index:
                    self.quarantine.add(map(QuarantinedSample.from_json, json.loads(other)))

    def _hold(self, work: StepInput, failure: StepFailed) -> None:
        self._held.append((work, failure))
        self._spikes_in_a_row += 1
        if self._spikes_in_a_row >= _LASTING:
            self._accept(self._held, is_of_data=True)

    def _accept(self, spiked: list[tuple[StepInput, StepFailed]], *, is_of_data: bool) -> None:
        """Takes a lasting change for the new usual, and trains on the steps that showed it."""
        spikes, (first, failure) = self._train_step.spikes, spiked[0]
        is_new = not self._has_changed_level or spikes.steps > _QUIET_STEPS
        if is_new and self._cluster.is_chief:
            cause = "the later batches are alike" if is_of_data else "it is the model that changed"
            message = f"{failure.message}; {cause}, so training goes on at this level"
            self._accountant.record(
                Fault(
                    code="spike", severity="warning", stage="step", message=message, step=first.step
                )
            )
        self._held = [] if is_of_data else self._held
        self._spikes_in_a_row, self._has_changed_level = 0, True
        spikes.begin_afresh(keep_calm=not is_of_data)
        if is_of_data:
            self.quarantine.release("spike")
        for work, _ in spiked:
            self.step(work)

    def _skip(self, work: StepInput, failure: StepFailed, *, is_models: bool = False) -> None:
        files = files_of(work.batch.samples)
        path = files[0] if files and work.samples == 1 else None
        fault = Fault(
            code=failure.code,
            stage="step",
            path=path,
            related=files[1:] if path else files,
            message=failure.message,
            step=work.step,
        )
        if not isinstance(failure, PeerFailed):
            self._accountant.record(fault)
        self._cluster.share_faults(self._accountant)
        self._step_counter.failed(work, fault, is_models=is_models)
