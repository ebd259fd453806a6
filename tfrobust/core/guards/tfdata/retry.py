"""Runs a failed element a second time, from Python, where its error can be read."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tfrobust.core.guards import native_log
from tfrobust.core.guards.causes import explained, is_bug, without_frames
from tfrobust.core.guards.fault_relay import FaultRelay, PendingFault
from tfrobust.core.guards.file_at_fault import input_fault
from tfrobust.core.guards.tf_private import Traced
from tfrobust.core.guards.tfdata.functions import files_read
from tfrobust.core.guards.tfdata.keyed_dataset import take_rows
from tfrobust.core.guards.tfdata.keys import SampleKeys
from tfrobust.core.liveness import watch
from tfrobust.faults import Fault, FaultError, files_of

_FEW_ROWS = 3


@dataclasses.dataclass(frozen=True)
class Retry:
    """Runs graph functions in order, and turns an error into a fault.

    Attributes:
        functions: The user's functions.
        outer: The value of each symbolic tensor that they have captured, by its `id`.
        relay: Waits for storage that has gone away.
        sample_keys: Turns keys into sample identities.
        reports_reads: Whether the supervisor is told of the files that are read.
    """

    functions: Sequence[Traced]
    outer: Mapping[int, tf.Tensor]
    relay: FaultRelay
    sample_keys: SampleKeys
    reports_reads: bool

    def sample(self, key: np.ndarray, value: Any) -> Any:
        """Returns the result for one sample, or else a `PendingFault`."""
        sample = self.sample_keys.sample(key.tolist())
        calls: list[tuple[Traced, Any]] = []

        def read() -> Any:
            calls.clear()
            with watch.reading(sample.files if self.reports_reads else ()):
                return self._run(value, calls)

        try:
            return self.relay.outages.read(read)
        except FaultError as error:
            return PendingFault(error.fault)
        except tf.errors.OpError as error:
            if is_bug(error):
                raise
            files = [name for call in calls for name in files_read(*call)]
            behind = files_read(*calls[-1], error) if len({*files, *sample.files}) > 1 else []
            fault = input_fault(
                sample,
                error,
                value,
                function=lambda other: self._run(other, []),
                others=self.sample_keys.neighbours(key),
                read=files,
                decoding=behind[0] if len(behind) == 1 else None,
            )
            return PendingFault(fault, error=without_frames(error))

    def batch(
        self, keys: np.ndarray, batch: Any, spec: Any, size: int | None
    ) -> tuple[list[int], list[PendingFault], Any]:
        """Finds the bad rows of a batch. Returns the good rows, the faults, and the result.

        The result is that of the good rows, or `None` if the whole batch is lost. `size` is the
        batch size that the functions were traced for, if it is fixed.
        """
        samples, faults = self.sample_keys.samples(keys), []
        kept = list(range(len(samples)))

        def part(rows: list[int]) -> Any:
            return take_rows(batch, np.resize(rows, size or len(rows)))

        if has_rows := _has_rows(spec, batch, len(samples), size):
            for row in self._suspects(part, list(kept)):
                if isinstance(found := self.sample(keys[row], part([row])), PendingFault):
                    faults.append(dataclasses.replace(found, sample=samples[row]))
                    kept.remove(row)
            if not kept:
                return kept, faults, None
        try:
            result = self.relay.outages.read(
                lambda: self._run(part(kept) if has_rows else batch, [])
            )
            return (
                kept,
                faults,
                take_rows(result, np.arange(len(kept))) if size and has_rows else result,
            )
        except tf.errors.OpError as error:
            if is_bug(error):
                raise
            rest = [samples[row] for row in kept]
            message = f"the batch of {len(rest)} that starts at {rest[0]}: {explained(error)}"
            lost = Fault(code="input_error", stage="batch", related=files_of(rest), message=message)
            whole = PendingFault(lost, together=len(rest), error=without_frames(error))
            return kept, [*faults, whole], None

    def _suspects(self, part: Callable[[list[int]], Any], rows: list[int]) -> Iterator[int]:
        """Bisects `rows`, which fail together, and yields those of each small failing group."""
        if len(rows) <= _FEW_ROWS:
            yield from rows
            return
        for half in (rows[: len(rows) // 2], rows[len(rows) // 2 :]):
            try:
                self.relay.outages.read(functools.partial(self._run, part(half), []))
                continue
            except tf.errors.OpError:
                pass
            yield from self._suspects(part, half)

    def _run(self, value: Any, calls: list[tuple[Traced, Any]]) -> Any:
        for function in self.functions:
            calls.append((function, value))
            captured = [
                self.outer.get(id(each), each) for each in function.function.captured_inputs
            ]
            try:
                value = function.run_on_own_thread(value, captured)
            except tf.errors.OpError as error:
                native_log.handled(error)
                raise
        return value


def _has_rows(spec: Any, batch: Any, count: int, size: int | None) -> bool:
    """Returns whether every tensor of a batch has `count` rows, so that it can be split."""
    return all(
        isinstance(each, (tf.TensorSpec, tf.RaggedTensorSpec))
        and each.shape.rank
        and each.shape[0] == size
        and leaf.shape[0] == count
        for each, leaf in zip(tf.nest.flatten(spec), tf.nest.flatten(batch), strict=True)
    )
