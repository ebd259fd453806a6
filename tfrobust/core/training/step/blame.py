"""Records what was to blame for a failed step: some rows, the step, or nothing."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Mapping, Sequence

from tfrobust.core.training.adapters.adapter import Adapter
from tfrobust.core.training.distribute.replicas import Replicas
from tfrobust.core.training.step.bad_labels import with_bad_label
from tfrobust.core.training.step.diagnosis import holds_non_finite
from tfrobust.core.training.step.failure import StepFailed
from tfrobust.core.training.step.outliers import Outlier
from tfrobust.core.training.step.quarantine import Quarantine, QuarantinedSample
from tfrobust.core.training.step.step_counter import StepCounter, StepInput
from tfrobust.core.training.step.train_step import PeerFailed
from tfrobust.faults import Fault, SampleId, TooManyFaults, files_of

_NAN_LOSS = "the loss is nan, but the gradients are finite, so training goes on as in Model.fit"
_METRIC_RAISED = "a metric raised an error, so some batches are trained on and miss the metrics"


class Blame:
    """Keeps the log, the limits and the quarantine in step. All workers call it alike.

    Attributes:
        quarantine: The samples that stand blamed.
        has_warned_of_spike: Whether the run has had its one warning of a spike that is trained on.
    """

    def __init__(self, adapter: Adapter, replicas: Replicas, step_counter: StepCounter) -> None:
        self._model = replicas.model
        self.quarantine = Quarantine(has_stable_ids=adapter.has_stable_ids)
        self.has_warned_of_spike = False
        self._account, self._accountant = adapter.account, adapter.account.accountant
        self._adapter, self._cluster, self._step_counter = adapter, replicas.cluster, step_counter

    def screen(self, work: StepInput) -> StepInput:
        """Returns `work` without the samples in quarantine, and blames new copies of them."""
        bad, copies = self.quarantine.screen(work.batch)
        if not self.quarantine.has_stable_ids and self._cluster.any(bool(copies)):
            self._record(work, copies)
        return work.without(bad)

    def rows(self, work: StepInput, failures: Mapping[int, StepFailed]) -> None:
        """Blames the samples in some rows of `work`."""
        batch, rows, culprits = work.batch, sorted(failures), {}
        is_nan_usual = holds_non_finite(work.without(rows).batch.data)
        for row, digest in zip(rows, batch.digests(rows), strict=True):
            fault = Fault(code=failures[row].code, stage="step", message=failures[row].message)
            held_nan = not is_nan_usual and holds_non_finite(batch.take([row]).data)
            culprits[row] = QuarantinedSample(
                batch.samples[row], digest, fault, held_nan, batch.samples[row]
            )
        self._record(work, culprits)

    def step(self, work: StepInput, failure: StepFailed, *, is_models: bool = False) -> None:
        """Records a step that is skipped whole."""
        files = files_of(work.batch.samples)
        path = files[0] if files and work.samples == 1 and not is_models else None
        fault = Fault(
            code=failure.code,
            stage="step",
            path=path,
            related=files[1:] if path else files,
            message=failure.message,
            step=work.step,
        )
        sample = work.batch.samples[0] if path else SampleId()
        reworded = with_bad_label(fault, sample, self._adapter, work.batch.data, self._model)
        if reworded is not fault:
            fault = reworded.of(sample)
        if not isinstance(failure, PeerFailed):
            self._accountant.record(fault)
        self._cluster.share_faults(self._accountant)
        self._step_counter.failed(work, fault, is_models=is_models)

    def warn(self, failure: StepFailed, step: int) -> None:
        """Warns, once in a run for each cause, of an unusual step that was trained on."""
        if not self._cluster.is_chief:
            return
        if failure.code != "spike":
            cause = _NAN_LOSS if failure.code == "non_finite" else _METRIC_RAISED
            if not any(fault.message.startswith(cause) for fault in self._accountant.faults):
                detail = "" if failure.code == "non_finite" else f": {failure.message}"
                self._warn(failure.code, cause + detail, step)
        elif not self.has_warned_of_spike:
            cause = "no sample shows itself to be invalid, so training goes on as in Model.fit"
            self._warn(failure.code, f"{failure.message}; {cause}", step)

    def release(self, outside: Sequence[Outlier], step: int | None = None) -> None:
        """Clears the samples that spiked, but for those still `outside`."""
        released = self.quarantine.release(outside)
        for each in released:
            self._account.withdraw(each.name, each.fault)
        if released and (self._cluster.is_chief or not self._account.is_shared):
            others = f" and {len(released) - 1:,} more" if released[1:] else ""
            message = "large losses alone show no sample to be invalid. No longer left out: "
            self._warn("spike", f"{message}{released[0].name}{others}", step)
        self._cluster.share_faults(self._accountant)

    def _warn(self, code: str, message: str, step: int | None) -> None:
        self.has_warned_of_spike |= code == "spike"
        self._accountant.record(
            Fault(code=code, severity="warning", stage="step", message=message, step=step)
        )

    def _record(self, work: StepInput, found: Mapping[int, QuarantinedSample]) -> None:
        stop, culprits = None, []
        try:
            for row, culprit in found.items():
                name = self._adapter.locate(culprit.sample, work.batch.take([row]))
                culprits.append(culprit._replace(name=name))
                fault = dataclasses.replace(culprit.fault, step=work.step)
                fault = with_bad_label(
                    fault, name, self._adapter, work.batch.take([row]).data, self._model
                )
                self._account.blame(name, fault, work.batch.start + row)
        except TooManyFaults as error:
            stop = error
        self._cluster.share_faults(self._accountant, stop)
        self.quarantine.add(culprits)
        if self._account.is_shared:  # Another worker may be given the sample next time.
            message = json.dumps([each.to_json() for each in culprits]).encode()
            for index, other in enumerate(self._cluster.gather_bytes(message)):
                if index != self._cluster.index:
                    self.quarantine.add(map(QuarantinedSample.from_json, json.loads(other)))
