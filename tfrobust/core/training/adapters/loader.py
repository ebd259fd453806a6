"""The adapter for `guarded_batches`, which reads the loader directly and bypasses tf.data."""

from __future__ import annotations

import contextlib
import hashlib
from collections.abc import Iterator, Sequence

import numpy as np
import tensorflow as tf

from tfrobust.core.guards.batch_loader import BatchLoader, WorkerShard
from tfrobust.core.storage import fingerprint_files
from tfrobust.core.training.adapters.adapter import Adapter
from tfrobust.core.training.batches import Batch
from tfrobust.faults import Account


class LoaderAdapter(Adapter):
    """Used when the result of `guarded_batches` is passed with no operation added to it."""

    has_stable_ids = True

    def __init__(self, loader: BatchLoader, account: Account) -> None:
        super().__init__(account)
        self.spec, self.length, self.batch_size = loader.spec, loader.length, loader.size
        self._whole = self._loader = loader
        self._source = loader.source
        account.total, account.census = loader.source.total, loader.source.census

    def opened(
        self, *, seed: int | None, share: WorkerShard | None
    ) -> contextlib.AbstractContextManager[None]:
        for fault in self._source.faults:
            self.account.accountant.record(fault, quiet=True)
        if share is not None:
            self._loader = BatchLoader(self._source, self._whole.size, self._whole.relay, share)
            self.length, self.divided = self._loader.length, True
        return self._loader.relay.reporting_to(self.account, self._source.files)

    def read(self, number: int) -> Iterator[Batch]:
        self._source.epoch = number
        for numbers, *arrays in self._loader.batches():
            data = tf.nest.pack_sequence_as(self.spec, list(map(_without_copy, arrays)))
            yield Batch(data, numbers, self._loader.identify)

    def example(self) -> Batch:
        zeros = tf.nest.map_structure(lambda e: tf.zeros((1, *e.shape), e.dtype), self._source.spec)
        return Batch(zeros, range(1))

    def identity(self) -> str:
        return hashlib.sha256(repr(sorted(self._source.files)).encode()).hexdigest()

    def files(self) -> Sequence[str]:
        return self._source.files

    def fingerprint(self) -> str:
        # Equal to `DatasetAdapter.fingerprint` for these files, which stored checkpoints hold.
        return fingerprint_files(self._source.files) + hashlib.sha256().hexdigest()

    def skip(self, number: int) -> bool:
        return True


def _without_copy(array: np.ndarray) -> tf.Tensor:
    """Returns a tensor that shares the memory of `array`, or a copy if that is not aligned."""
    if array.ctypes.data % 64:
        return tf.convert_to_tensor(array)
    return tf.experimental.dlpack.from_dlpack(array.__dlpack__())
