"""Takes steps as fast as they can go, and hands the few that fail to `Recovery`."""

from __future__ import annotations

import collections
import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tfrobust.core.training.adapters.adapter import Adapter
from tfrobust.core.training.lowered_rate import rate_variables
from tfrobust.core.training.step.failure import StepFailed
from tfrobust.core.training.step.guarded import Call, GuardedStep
from tfrobust.core.training.step.recovery import Recovery
from tfrobust.core.training.step.step_counter import StepCounter, StepInput
from tfrobust.core.training.step.train_step import TrainStep

_CALLS_AHEAD = 4


@dataclasses.dataclass
class _Launched:
    """A call that has not been settled, with the learning rates that its steps were given."""

    step: GuardedStep
    call: Call
    works: Sequence[StepInput]
    rates: list[tf.Tensor]


class Trainer:
    """Runs the steps of an execution in one call, and on an accelerator reads how they went later.

    A call commits only if the one before it has. So after a failure nothing later has happened,
    and the batches, which are kept until then, are taken again one at a time.
    """

    def __init__(self, train_step: TrainStep, adapter: Adapter) -> None:
        self.train_step = train_step
        self.step_counter = StepCounter(adapter.account)
        self.recovery = Recovery(train_step, adapter, self.step_counter)
        self._launched: collections.deque[_Launched] = collections.deque()

    @property
    def first_unsettled(self) -> int | None:
        """The number of the first step whose outcome is not known yet."""
        return self._launched[0].works[0].step if self._launched else None

    def train(self, works: Sequence[StepInput]) -> None:
        """Starts the steps of one execution. Unless it runs ahead, they have ended on return."""
        train_step, step = self.train_step, self.train_step.step
        works = [self.recovery.screen(work) for work in works]
        is_plain = not (step.transaction.is_eager or train_step.replicas.cluster.size > 1)
        shards = [
            train_step.shards_of(work.batch, work.slots)
            if is_plain and work.batch.size and not (work.places and train_step.is_stateful)
            else None
            for work in works
        ]
        programs = [each and step.programs.traced_for(each.parts) for each in shards]
        for program, numbers in itertools.groupby(range(len(works)), programs.__getitem__):
            rest = list(numbers)
            while rest and (program is None or self._needs_care()):
                self.settle()
                self.recovery.step(works[rest.pop(0)])
            if program is not None and rest:
                self._launch(step, program, [works[n] for n in rest], [shards[n] for n in rest])
        self.settle(leave=_CALLS_AHEAD if train_step.runs_ahead else 0)

    def settle(self, *, leave: int = 0) -> None:
        """Waits for all but the last few calls, and deals with what has failed."""
        while len(self._launched) > leave:
            first = self._launched.popleft()
            outcome = first.step.settle(first.call)
            for work in first.works[: outcome.steps]:
                self.step_counter.passed(work, work.batch.size, outcome.outputs)
            if outcome.reading is not None:
                samples = sum(work.batch.size for work in first.works)
                self.train_step.observe(outcome.reading, first.works, samples)
            else:
                first.works = first.works[outcome.steps :]
                self._take_again(first, outcome.failure)

    def _needs_care(self) -> bool:
        return self.train_step.spikes.is_young or self.recovery.is_wary

    def _launch(
        self, step: GuardedStep, program: Any, works: list[StepInput], group: list[Any]
    ) -> None:
        train_step, rates = self.train_step, []
        if train_step.runs_ahead:
            rates = [tf.identity(each) for each in rate_variables(train_step.replicas.model)]
        after = self._launched[-1].call.committed if self._launched else None
        call = step.launch(program, group, train_step.spikes.limits, after=after)
        self._launched.append(_Launched(step, call, works, rates))
        if call.failure is not None or not train_step.runs_ahead:
            self.settle()

    def _take_again(self, first: _Launched, failure: StepFailed | None) -> None:
        undone, self._launched = [first, *self._launched], collections.deque()
        variables = rate_variables(self.train_step.replicas.model) if first.rates else []
        latest = [tf.identity(each) for each in variables]
        for launched in undone:
            for variable, rate in zip(variables, launched.rates, strict=False):
                variable.assign(rate)
            for work in launched.works:
                self.recovery.step(work, failure)
                failure = None
        for variable, rate in zip(variables, latest, strict=True):
            variable.assign(rate)
