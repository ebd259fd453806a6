"""The training step of a whole cluster: it commits on every replica, or on none."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import json
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import tensorflow as tf

from tfrobust.core.training.adapters.adapter import Adapter
from tfrobust.core.training.adapters.arguments import class_weighting
from tfrobust.core.training.batches import Batch
from tfrobust.core.training.distribute.replicas import Replicas, Shards
from tfrobust.core.training.step.definition import StepDefinition
from tfrobust.core.training.step.failure import StepFailed
from tfrobust.core.training.step.guarded import GuardedStep, Outcome, kept_with
from tfrobust.core.training.step.measures import StepMeasures
from tfrobust.core.training.step.outliers import Outliers
from tfrobust.core.training.step.probes import tracks_loss
from tfrobust.core.training.step.spikes import SpikeWatch
from tfrobust.core.training.step.stateful_rows import in_place, is_stateful
from tfrobust.core.training.step.step_counter import StepInput
from tfrobust.faults import UsageError

_FEWEST_ROWS = 4  # Among fewer, none can be said to stand out.


class PeerFailed(StepFailed):
    """The step was rolled back for a fault that another worker records."""


class TrainStep:
    """Runs `model.train_step` on a batch.

    A worker that raises before the gradients are exchanged leaves the others waiting. So it joins
    them with a sample of weight zero, and then all vote to roll back. Where a step could raise
    during the exchange, each worker first rehearses its batch with the optimizers switched off.

    Args:
        replicas: The replicas of a compiled model.
        adapter: The input, which gives the spec of a batch.
        class_weight: The weight of each class, if any.
        may_run_ahead: Whether the callbacks can do with hearing of a step some steps late.

    Attributes:
        spikes: What follows the steps that commit.
        outliers: What knows the range of their values.
        needs_full_batches: Whether the model has failed on a batch for its size alone.
    """

    def __init__(
        self,
        replicas: Replicas,
        adapter: Adapter,
        class_weight: Mapping[int, float] | None,
        *,
        may_run_ahead: bool,
    ) -> None:
        self.replicas, self._model, self._cluster = replicas, replicas.model, replicas.cluster
        factor, is_stable = adapter.account.accountant.policy.spike_factor, adapter.has_stable_ids
        self.spikes = SpikeWatch(factor)
        self.outliers = Outliers(factor or math.inf, self._cluster, has_stable_ids=is_stable)
        self.needs_full_batches = False
        self._adapter, self._may_run_ahead = adapter, may_run_ahead
        self._class_weight = dict(class_weight or {})
        self._filler: Batch | None = None
        self._is_filler_sound = False
        self._step: GuardedStep
        self._rehearsal: GuardedStep
        self._without_metrics: list[GuardedStep]
        self._build()

    @property
    def step(self) -> GuardedStep:
        """The step, traced anew if a callback has compiled the model again."""
        if self._model.train_function is not self._keras_function:
            self._build()
            self.spikes.begin_afresh()
        return self._step

    @functools.cached_property
    def is_stateful(self) -> bool:
        """Whether each row has to keep its place. It is first asked once the model is built."""
        return is_stateful(self._model)

    @property
    def variables(self) -> list[tf.Variable]:
        """Every variable that the step is known to use."""
        return self.step.transaction.variables

    @property
    def may_fail_in_metric(self) -> bool:
        """Whether the step has metrics, and can raise. Under XLA nothing does."""
        return not (self.step.transaction.is_compiled or all(map(tracks_loss, self._model.metrics)))

    @contextlib.contextmanager
    def without_metrics(self) -> Iterator[None]:
        """Within the block, `commit` updates no metric but the losses."""
        usual = self.step, self._rehearsal
        self._step, self._rehearsal = self._without_metrics
        try:
            yield
        finally:
            self._step, self._rehearsal = usual

    def build(self, batch: Batch | None) -> None:
        """Creates the variables that a step on `batch` would, and changes none."""
        with contextlib.suppress(StepFailed):
            shards = self.shards_of(batch if batch and batch.size else self._idle_batch())
            self.step.programs.for_batch(shards.parts)
            if self._model.run_eagerly:
                self._probe(shards, commit=False)

    def shards_of(self, batch: Batch, slots: int = 0, *, share: float = 1.0) -> Shards:
        """Cuts a batch that had `slots` rows. Where shapes are fixed, copies fill the gaps."""
        replicas, transaction = self.replicas, self._step.transaction
        is_fixed = transaction.is_compiled or replicas.static or self.needs_full_batches
        size = slots if slots > batch.size and (is_fixed or self.is_stateful) else batch.size
        size += -size % replicas.count if replicas.static else 0
        return replicas.split(batch.filled(size), share=share)

    def commit(self, work: StepInput, *, lenient: bool = False) -> tuple[dict[str, Any], int]:
        """Trains on this worker's part of a batch, or raises `StepFailed` on every worker.

        Returns the logs, and the number of samples on all workers. With none, nothing is done.
        If `lenient`, the step is taken whatever its loss is, and raises the limits for good.
        """
        sizes, fillers = zip(
            *self._cluster.gather(work.batch.size, self._is_filler_sound), strict=True
        )
        samples = sum(sizes)
        if not samples:
            return {}, 0
        with in_place(self._model, work.batch, work.places, work.slots) as batch:
            if self._cluster.size > 1:
                outcome = self._commit_together(work, batch, samples, lenient, all(fillers))
            else:
                shards = self.shards_of(batch, work.slots)
                outcome = self.step(shards, self.spikes.limits, lenient=lenient)
        assert outcome.reading is not None
        self.observe(outcome.reading, [work], samples, is_lasting=lenient)
        return outcome.outputs, samples

    def observe(
        self,
        reading: StepMeasures,
        works: Sequence[StepInput],
        samples: int,
        *,
        is_lasting: bool = False,
    ) -> None:
        """Follows a call that has committed. Only the few batches that stand out are looked at."""
        self.spikes.observe(reading, samples, is_lasting=is_lasting)
        for work in works if self.spikes.stood_out else ():
            self.spikes.allow_for(self.outliers.widen(work.batch))

    def trial(
        self, batch: Batch, slots: int = 0, *, strictness: float | None = None
    ) -> StepFailed | None:
        """Returns how a step on this worker alone would fail, if it would, and leaves no trace.

        It can spike only if a `strictness` is given, by which the limits are divided.
        """
        limits = self.spikes.limits
        limits = None if limits is None or strictness is None else limits / strictness
        try:
            self._probe(self.shards_of(batch, slots), limits, commit=False)
        except StepFailed as failure:
            return None if failure.is_of_loss_alone else failure
        return None

    def calibrate(self, work: StepInput) -> None:
        """Before there are recent steps, lets a batch's ordinary rows show what is usual."""
        spikes, batch = self.spikes, work.batch
        if spikes.factor is None or spikes.limits is not None or batch.size < _FEWEST_ROWS:
            return
        ordinary = work.without(self.outliers.find(batch)).batch
        if 0 < ordinary.size < batch.size:
            with contextlib.suppress(StepFailed):
                shards = self.shards_of(ordinary.filled(batch.size), work.slots)
                if reading := self._probe(shards, commit=False).reading:
                    spikes.prime(reading)
                    self.outliers.widen(ordinary)

    def get_state(self) -> dict[str, Any]:
        """Returns what a restart needs, to take the same decisions and trace the same graphs."""
        return {
            "traced_shapes": self.step.programs.shapes(),
            "spikes": self.spikes.get_state(),
            "needs_full_batches": self.needs_full_batches,
        }

    def set_state(self, state: Mapping[str, Any]) -> None:
        """Takes back what `get_state` returned, and creates every variable that there was."""
        self.needs_full_batches = state.get("needs_full_batches", False)
        self.step.programs.retrace(state["traced_shapes"])
        if self._model.run_eagerly and state["traced_shapes"]:
            self.build(None)
        self.spikes.set_state(state.get("spikes", {}))

    def _build(self) -> None:
        model, replicas, spec = self._model, self.replicas, self._adapter.spec
        model.make_train_function()
        self._keras_function = model.train_function
        weights = self._class_weight
        weigh = class_weighting(weights) if weights else lambda data: data
        rehearsal = StepDefinition(function=model.train_step, prepare=weigh, trains=True)
        probe = dataclasses.replace(rehearsal, measures_gradients=True)
        task, is_alone = dataclasses.replace(probe, applies=True), self._cluster.size == 1
        can_run_ahead = is_alone and replicas.is_accelerated and not model.run_eagerly
        self.runs_ahead = can_run_ahead and self._may_run_ahead
        bare = [dataclasses.replace(each, updates_metrics=False) for each in (task, rehearsal)]

        def make() -> list[GuardedStep]:  # A step is traced only once it is used.
            step = GuardedStep(replicas, task, spec, runs_ahead=self.runs_ahead)
            return [
                step,
                *(GuardedStep(replicas, each, spec) for each in (probe, rehearsal, *bare)),
            ]

        steps = kept_with(model.train_function, (spec, weights, self.runs_ahead), make)
        self._step, alone, self._rehearsal, *self._without_metrics = steps
        self._probe = self._step if is_alone else alone

    def _commit_together(
        self, work: StepInput, batch: Batch, samples: int, lenient: bool, all_can_idle: bool
    ) -> Outcome:
        step, limits, failure = self.step, self.spikes.limits, None
        own = batch if batch.size else self._idle_batch()
        shards = self.shards_of(own, work.slots, share=work.batch.size / samples)
        rehearses = not (all_can_idle and step.transaction.talks_last and step.programs.shapes())
        try:
            program = step.programs.for_batch(shards.parts)
            if batch.size and rehearses:
                self._rehearsal(shards, limits, commit=False, lenient=lenient)
                self._filler, self._is_filler_sound = batch.take([0]), True
        except StepFailed as error:
            failure = error
        if rehearses:
            self._vote(failure)
        if failure is None:
            call = step.launch(program, [shards], limits if batch.size else None, lenient=lenient)
            failure = None if rehearses else call.failure
        if failure is not None:
            idle = self.shards_of(self._idle_batch(), share=0)
            call = step.launch(program := step.programs.for_batch(idle.parts), [idle], None)
        outcome = step.settle(call)
        try:
            self._vote(failure or outcome.failure)
        except StepFailed:
            if outcome.failure is None:
                step.roll_back(program)
            raise
        return outcome

    def _idle_batch(self) -> Batch:
        """Returns a sample to run with weight zero, since every worker must join the step."""
        self._filler = self._filler or self._adapter.example()
        if self._filler is None:
            raise UsageError("This worker has no data at all. Give each worker some samples.")
        return self._filler

    def _vote(self, failure: StepFailed | None) -> None:
        """Raises on every worker if the step has failed on any, as it has on the first of them."""
        ballots = self._cluster.gather_bytes(json.dumps(vars(failure)).encode() if failure else b"")
        first = next((index for index, ballot in enumerate(ballots) if ballot), None)
        if first is not None:
            kind = StepFailed if first == self._cluster.index else PeerFailed
            raise kind(**json.loads(ballots[first]))
