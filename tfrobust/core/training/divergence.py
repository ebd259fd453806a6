"""Keeps a state from before any trouble, and goes back to it when a run diverges."""

from __future__ import annotations

from tfrobust.core.training.checkpoint.callback_state import StatefulCallback
from tfrobust.core.training.checkpoint.checkpointer import Checkpointer
from tfrobust.core.training.checkpoint.state import RunState, State
from tfrobust.faults import Fault, Severity, counted, remedy_for

_FAILURES_IN_A_ROW = 10
# A state is taken after each tenth of the steps so far, within these bounds.
_SHORTEST_STRETCH, _LONGEST_STRETCH = 20, 1000
_GREATEST_RISE = 2.0


class Divergence:
    """A state counts as healthy once the stretch after it has passed with no rise of the loss.

    States are kept in the host's memory, and only where a rewind or a checkpoint can use them.
    """

    def __init__(self, run: RunState, checkpointer: Checkpointer | None) -> None:
        self._run, self._checkpointer = run, checkpointer
        self._policy, self._step_counter = run.accountant.policy, run.trainer.step_counter
        self._spikes = run.trainer.train_step.spikes
        self._is_keeping = bool(checkpointer or self._policy.max_rewinds)
        self._healthy = checkpointer.healthy if checkpointer else None
        if checkpointer and checkpointer.has_saved and self._healthy is None:
            self._healthy = run.capture()  # A checkpoint that holds no refuge is one itself.
        self._candidate: State | None = None
        self._next_step = 0

    @property
    def is_due(self) -> bool:
        """Whether it is time for `take_state`."""
        return self._is_keeping and self._run.progress.total_steps >= self._next_step

    @property
    def is_evident(self) -> bool:
        """Whether so many steps have failed through the model that no more need be tried."""
        return len(self._step_counter.model_failures) >= _FAILURES_IN_A_ROW

    @property
    def refuge(self) -> State | None:
        """The healthy state, if the present one may not be. A checkpoint then holds both."""
        if self._healthy is None:
            return None
        then = self._healthy["own"]["spikes"]["loss"]
        has_risen = self._spikes.loss > _GREATEST_RISE * max(then, 1)
        return self._healthy if self._run.cluster.any(has_risen or self._is_in_trouble()) else None

    def take_state(self) -> None:
        """Judges the last state that was taken, and takes another. All steps must be settled."""
        steps, candidate = self._run.progress.total_steps, self._candidate
        self._next_step = steps + min(max(steps // 10, _SHORTEST_STRETCH), _LONGEST_STRETCH)
        if self._healthy is not None and self._run.cluster.any(self._is_in_trouble()):
            self._candidate = None
            return
        if candidate is not None:
            then = candidate["own"]["spikes"]["loss"]
            if not self._run.cluster.any(self._spikes.loss > _GREATEST_RISE * then):
                self._healthy = candidate
        self._candidate = self._run.capture()
        self._healthy = self._healthy or self._candidate

    def handle(self) -> None:
        """Goes back and halves the rate. With no rewind left, goes back, saves and stops."""
        run, healthy, failures = self._run, self._healthy, self._step_counter.model_failures
        self._step_counter.start_over()
        rewinds = sum(
            f.code == "diverged" and f.severity == "warning" for f in run.accountant.faults
        )
        rewinding = healthy is not None and rewinds < self._policy.max_rewinds
        message = f"{counted(len(failures), 'step')} in a row failed, and no sample is to blame"
        message += f" ({failures[0].message})"
        rates = run.rate.rates()
        if healthy is not None:
            run.assign(healthy)
            back = run.progress.total_steps - healthy["progress"]["total_steps"]
            message += f"; the model is back as it was {counted(back, 'step')} ago"
        if rewinding:
            message += (
                f", at half the learning rate (rewind {rewinds + 1} of {self._policy.max_rewinds})"
            )
        if run.cluster.is_chief:
            severity: Severity = "warning" if rewinding else "error"
            step = failures[0].step
            run.accountant.record(
                Fault(code="diverged", severity=severity, stage="step", message=message, step=step)
            )
        run.cluster.share_faults(run.accountant)
        if healthy is not None and rewinding:
            self._go_on(healthy, rates)
            return
        if healthy is not None and self._checkpointer is not None:
            self._checkpointer.save(run, healthy, has_diverged=True)
        run.accountant.stop(f"the run has diverged: {message}", remedy_for("diverged"))

    def _go_on(self, healthy: State, latest: list[float]) -> None:
        run = self._run
        since = run.rate.value / healthy["own"]["rate_factor"]
        rates = [
            min(then * since, now) / 2 for then, now in zip(run.rate.rates(), latest, strict=True)
        ]
        run.rate.set(run.rate.value / 2, rates)
        run.model.reset_metrics()
        self._spikes.set_state(healthy["own"]["spikes"])
        self._candidate = None
        run.accountant.start_over(samples=False)
        for callback in run.callbacks:
            if isinstance(callback, StatefulCallback):
                callback.on_rewind()

    def _is_in_trouble(self) -> bool:
        return bool(self._step_counter.model_failures) or self._spikes.has_run_away
