"""Takes one step with care: if it fails, finds out what is to blame, and trains on the rest."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping
from typing import Any

from tfrobust.core.training.adapters.adapter import Adapter
from tfrobust.core.training.batches import Batch
from tfrobust.core.training.step.blame import Blame
from tfrobust.core.training.step.diagnosis import holds_non_finite
from tfrobust.core.training.step.failure import StepFailed
from tfrobust.core.training.step.isolation import BadRowSearch
from tfrobust.core.training.step.outliers import Outlier
from tfrobust.core.training.step.step_counter import StepCounter, StepInput
from tfrobust.core.training.step.train_step import TrainStep

_LASTING = 8  # So many steps in a row that are full of outliers are a new level.
_FULL = 0.25  # A step is full of outliers if they are more than this share of it.
_STAND_INS = 3  # So many rows are tried where the last good batch is not at hand.


class Recovery:
    """Blames a sample, a step or the model, each only on evidence. All workers call it alike.

    After a spike, a sample is at fault if its values lie far outside all others. If none does, the
    step is taken as `Model.fit` takes it. After any other failure, the model is at fault if the
    last good batch now fails too. Otherwise a sample is, if it fails on its own and its batch
    passes without it. What is left is the step's.
    """

    def __init__(self, train_step: TrainStep, adapter: Adapter, step_counter: StepCounter) -> None:
        self._train_step, self._step_counter = train_step, step_counter
        self._outliers = train_step.outliers
        self._accountant, self._cluster = adapter.account.accountant, train_step.replicas.cluster
        self._blame = Blame(adapter, train_step.replicas, step_counter)
        self._held: list[StepInput] = []
        self._spikes_in_a_row = 0

    @property
    def is_holding(self) -> bool:
        """Whether steps were full of outliers, and it is not yet known if that will last."""
        return bool(self._held)

    @property
    def is_wary(self) -> bool:
        """Whether the last step was full of outliers."""
        return bool(self._spikes_in_a_row)

    def screen(self, work: StepInput) -> StepInput:
        """Returns `work` without the samples that are known to be bad."""
        return self._blame.screen(work)

    def step(self, work: StepInput, failure: StepFailed | None = None) -> None:
        """Trains on as much of `work` as is sound. It may be known to end in `failure`."""
        if self.is_wary and self._is_full_of_outliers(work):
            self._hold(work)
            return
        self.flush()
        self._spikes_in_a_row = 0
        self._train_step.calibrate(work)
        self._take(work, failure, may_hold=True)

    def end_epoch(self) -> None:
        """Settles the steps that are held. If the epoch has had no others, they are a new level."""
        if self._held and not self._step_counter.counts.steps:
            self._accept_held()
        self.flush()
        if self._outliers.outside:  # Later values may have closed the gap.
            self._review([], step=None)
        self._blame.quarantine.begin_epoch()

    def flush(self) -> None:
        """Settles the steps that are held, as a change that did not last."""
        held, self._held = self._held, []
        if len(held) > 1:  # A later one may show that the first is data.
            found = [each for work in held for each in self._find_outliers(work).values()]
            self._review(itertools.chain(*found), held[0].step)
        for work in held:
            self._take(work)

    def get_state(self) -> dict[str, Any]:
        """Returns what it has learned of the samples and the model. No step may be held."""
        return {
            "quarantine": self._blame.quarantine.get_state(),
            "outliers": self._outliers.get_state(),
            "tally": self._step_counter.get_state(),
            "course": [self._spikes_in_a_row, self._blame.has_warned_of_spike],
        }

    def set_state(self, state: Mapping[str, Any]) -> None:
        """Takes back what `get_state` returned."""
        self._blame.quarantine.set_state(state["quarantine"])
        self._outliers.set_state(state.get("outliers", {}))
        self._step_counter.set_state(state.get("tally", {}))
        self._spikes_in_a_row, self._blame.has_warned_of_spike = state["course"]
        if "outliers" not in state:  # Format 2 blamed samples for their loss alone.
            self._blame.release([])

    def _take(
        self, work: StepInput, failure: StepFailed | None = None, *, may_hold: bool = False
    ) -> None:
        failure = self._train(work, failure, may_hold=may_hold)
        if failure is None:
            return
        if failure.is_of_whole_batch:
            self._blame.step(work, failure)
            return
        if self._step_counter.model_failures and failure.code == "non_finite":
            self._blame.step(work, failure, is_models=True)  # The model has not changed since.
            return
        control = self._control_failure(work, failure)
        is_strained = self._cluster.any(self._train_step.spikes.has_run_away) or control == "spike"
        has_new_nan = self._cluster.any(self._has_new_nan(work)) and not failure.overflowed
        is_models = control == "non_finite" or (is_strained and not has_new_nan)
        is_models = is_models and failure.code == "non_finite"
        if is_models or control not in (None, "spike") or not self._isolate(work):
            is_untried = not self._step_counter.has_passed and failure.blames_model
            self._blame.step(work, failure, is_models=is_models or is_untried)

    def _train(
        self, work: StepInput, failure: StepFailed | None = None, *, may_hold: bool = False
    ) -> StepFailed | None:
        """Takes the step, and deals with what is only unusual. Returns any other failure."""
        failure = failure or self._commit(work)
        if failure is not None and self._passes_without_metrics(work, failure):
            self._blame.warn(failure, work.step)
            return None
        if failure is None or not (failure.code == "spike" or failure.is_of_loss_alone):
            return failure
        if failure.code == "spike":
            if may_hold and self._is_full_of_outliers(work):
                self._hold(work)
                return None
            if self._leave_out_outliers(work, failure):
                return None
        if (worse := self._commit(work, lenient=True)) is None:
            self._blame.warn(failure, work.step)
        return worse

    def _passes_without_metrics(self, work: StepInput, failure: StepFailed) -> bool:
        """Returns whether a metric alone has raised. The step has then been taken without it."""
        has_raised = failure.code == "step_error" and not failure.is_of_whole_batch
        if not (has_raised and self._train_step.may_fail_in_metric):
            return False
        with self._train_step.without_metrics():
            return self._commit(work) is None

    def _commit(self, work: StepInput, *, lenient: bool = False) -> StepFailed | None:
        try:
            logs, samples = self._train_step.commit(work, lenient=lenient)
        except StepFailed as failure:
            return failure
        if samples:
            self._step_counter.passed(work, samples, logs)
        else:
            self._step_counter.lost(work)
        return None

    def _leave_out_outliers(self, work: StepInput, failure: StepFailed) -> bool:
        """Returns whether outliers were to blame for a spike. The rest has then been dealt with."""
        batch, found = work.batch, self._find_outliers(work)
        self._review(itertools.chain(*found.values()), work.step)
        outside, culprits = set(self._outliers.outside), {}
        for row in (row for row, parts in found.items() if outside.intersection(parts)):
            alone = batch.take([row]).filled(batch.size)
            if harm := self._train_step.trial(alone, work.slots, strictness=1):
                size = max(each.size for each in found[row])
                cause = f"{(harm if harm.code == 'spike' else failure).message}; "
                cause += f"the sample holds a value of size {size:.3g}, far outside all others"
                culprits[row] = StepFailed("spike", cause)
        if not self._cluster.any(bool(culprits)):
            return False
        if self._accountant.policy.isolate:
            self._blame.rows(work, culprits)
            self._take(work.without(culprits))
        else:
            self._blame.step(work, failure)
        return True

    def _review(self, new: Iterable[Outlier], step: int | None) -> None:
        self._train_step.spikes.allow_for(self._outliers.review(list(new)))
        self._blame.release(self._outliers.outside, step)

    def _find_outliers(self, work: StepInput) -> dict[int, list[Outlier]]:
        """Returns the rows that are outliers. The others widen the range that they are held to."""
        found = self._outliers.find(work.batch, self._accountant.epoch)
        self._train_step.spikes.allow_for(self._outliers.widen(work.without(found).batch))
        return found

    def _is_full_of_outliers(self, work: StepInput) -> bool:
        counts = self._cluster.gather(len(self._find_outliers(work)), work.batch.size)
        outliers, size = map(sum, zip(*counts, strict=True))
        return outliers > _FULL * size

    def _hold(self, work: StepInput) -> None:
        self._held.append(work)
        self._spikes_in_a_row += 1
        if self._spikes_in_a_row >= _LASTING:
            self._accept_held()

    def _accept_held(self) -> None:
        """Takes a lasting change for the new usual, and trains on the steps that showed it."""
        self._train_step.spikes.allow_for(
            self._outliers.widen_to_usual([w.batch for w in self._held])
        )
        self._spikes_in_a_row = 0
        self.flush()

    def _has_new_nan(self, work: StepInput) -> bool:
        """Returns whether `work` holds NaN or infinity, as the last good batch did not."""
        last = self._step_counter.last_good
        is_usual = last is not None and holds_non_finite(last.batch.data)
        return not is_usual and holds_non_finite(work.batch.data)

    def _control_failure(self, work: StepInput, failure: StepFailed) -> str | None:
        """Returns the code with which the last good batch fails now, on any worker."""
        last, train_step = self._step_counter.last_good, self._train_step
        controls = [last.batch] if last and last.batch.size else []
        if last is None and self._step_counter.has_passed and failure.code == "non_finite":
            controls = self._stand_ins(work.batch)
        slots, strictness = (last or work).slots, (train_step.spikes.factor or 1) ** 0.5
        trials = [train_step.trial(each, slots, strictness=strictness) for each in controls]
        own = trials[0] if trials and all(trials) else None
        codes = self._cluster.gather_bytes(own.code.encode() if own else b"")
        return next((code.decode() for code in codes if code), None)

    def _stand_ins(self, batch: Batch) -> list[Batch]:
        """Returns some rows that look sound, since a checkpoint does not hold a good batch."""
        outliers = self._outliers.find(batch)
        rows = (batch.take([row]) for row in range(batch.size) if row not in outliers)
        finite = (each.filled(batch.size) for each in rows if not holds_non_finite(each.data))
        return list(itertools.islice(finite, _STAND_INS))

    def _isolate(self, work: StepInput) -> bool:
        """Returns whether some samples were to blame. The rest has then been trained on."""
        if not self._accountant.policy.isolate:
            return False
        batch, train_step, cluster = work.batch, self._train_step, self._cluster
        suspects = self._blame.quarantine.suspects(batch)
        search = BadRowSearch(batch, lambda rows: train_step.trial(rows, work.slots), suspects)

        def fails_here() -> bool:
            rest = batch.take(search.rest)
            return cluster.size == 1 or bool(rest.size and train_step.trial(rest, work.slots))

        while cluster.any(fails_here() and search.find_more()):
            bad, size = map(
                sum, zip(*cluster.gather(len(search.culprits), batch.size), strict=True)
            )
            if bad == size and not (size == 1 and self._is_sound_without(work)):
                return False
            if self._commit_rest(work, search):
                return True
        if train_step.needs_full_batches or not cluster.any(len(search.rest) < work.slots):
            return False
        train_step.needs_full_batches = True  # Perhaps the rest fails only for being fewer.
        train_step.needs_full_batches = self._commit_rest(work, search)
        return train_step.needs_full_batches

    def _is_sound_without(self, work: StepInput) -> bool:
        """Returns whether the model can be trusted, where no other row can show it."""
        return self._step_counter.has_passed or self._cluster.any(holds_non_finite(work.batch.data))

    def _commit_rest(self, work: StepInput, search: BadRowSearch) -> bool:
        if self._train(work.without(search.culprits)) is not None:
            return False
        self._blame.rows(work, search.culprits)
        return True
