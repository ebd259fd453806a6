"""Counts the samples that one pass over a rebuilt pipeline loses, as its batches are handed out."""

from __future__ import annotations

import dataclasses

import tensorflow as tf

from tfrobust.core.guards.causes import explained
from tfrobust.core.guards.file_at_fault import file_in_use
from tfrobust.core.guards.tfdata.keyed_dataset import KeyedDataset
from tfrobust.faults import Fault, SampleId, Stage, counted

_ENDED = "a generator raised, and what it had left to give is lost"


class PassLosses:
    """Counts the lost samples of one pass.

    Args:
        keyed: The rebuilt pipeline.
        kinds: The kinds of operation in it.
        batch_size: The size of a full batch, if it is known.

    Attributes:
        tried: How many samples have been handed out or lost.
    """

    def __init__(self, keyed: KeyedDataset, kinds: set[str], batch_size: int | None) -> None:
        self._keyed, self._account = keyed, keyed.relay.account
        self._is_repeated, self._size = "repeat" in kinds, batch_size or 1
        self.tried = self._marks = self._errors = self._elements = self._never_given = 0
        self._endings: list[Fault] = []
        for removal in keyed.removals:
            removal.begin_pass()

    def before(self, keys: tf.Tensor, size: int) -> None:
        """Counts the losses marked on a batch of `size`, just before it is handed out."""
        keyed = self._keyed
        self._size = max(self._size, size)
        self.tried += size
        self._elements += size if keyed.batched else 1
        if lost := keyed.sample_keys.losses_in(keys, is_batch=keyed.batched):
            self._marks += lost
            self._count(lost)

    def unguarded(self, error: tf.errors.OpError, *, is_ending: bool) -> None:
        """Records an error that no guard caught. `is_ending` says that it ended a generator."""
        self._errors += 1
        stage: Stage = "read" if self._keyed.batched else "batch"
        # The error may arrive before earlier samples that are buffered, so its position is unknown.
        lost = (
            f"error {self._errors:,} of the pass cost a {'sample' if stage == 'read' else 'batch'}"
        )
        message = f"{_ENDED if is_ending else lost}: {explained(error)}"
        fault = Fault(code="input_error", stage=stage, path=file_in_use(error), message=message)
        if is_ending and not self._is_repeated:
            self._endings.append(fault)
        else:
            self._account.accountant.record(fault)
        before = self.tried
        self._count(1, is_estimate=is_ending)
        self._never_given += (self.tried - before) * is_ending
        place, self._elements = self._elements, self._elements + 1
        self._account.beside("reads").count(SampleId(None, place), fault, place)

    def end_pass(self) -> None:
        """Counts the losses that were marked on no batch, as when the last samples are bad."""
        removals = self._keyed.removals
        self._count(max(sum(each.marked for each in removals if not each.is_cut) - self._marks, 0))
        for removal in removals:
            removal.end_pass()
        if len(self._endings) == 1:
            [fault] = self._endings
            given = counted(self.tried - self._never_given, "sample")
            message = f"the pass ended after {given}, since {fault.message}"
            self._endings = [dataclasses.replace(fault, message=message)]

    def close(self) -> None:
        """Records the errors of generators. They were held back to add how far the pass came."""
        for fault in self._endings:
            self._account.accountant.record(fault)

    def _count(self, elements: int, *, is_estimate: bool = False) -> None:
        """Counts lost elements. If they are batches, each is taken to be a full one."""
        if elements:
            are_samples = self._keyed.batched
            samples = elements if are_samples else elements * self._size
            self.tried += samples
            self._account.leave_out(samples, is_estimate=is_estimate or not are_samples)
