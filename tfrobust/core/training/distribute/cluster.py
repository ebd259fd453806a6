"""How the workers of a cluster agree. With one worker, every call returns at once."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Sequence

import numpy as np
import tensorflow as tf

from tfrobust.core.liveness import watch
from tfrobust.core.storage import original_path
from tfrobust.core.storage.excluded import Excluded, read_excluded
from tfrobust.core.training.distribute.strategies import worker_index
from tfrobust.faults import Accountant, FaultLog, FaultPolicy, TooManyFaults
from tfrobust.faults.exclusion import Exclusion

_SMALLEST_MESSAGE = 64
_LARGEST_MESSAGE = 64 * 16**4
_WORD = np.dtype(np.int64)


class Cluster:
    """Exchanges small values through the strategy's collectives.

    Without a strategy, this process works alone. Every worker must make the same calls in the
    same order.
    """

    def __init__(self, strategy: tf.distribute.Strategy = None) -> None:
        self._strategy = strategy
        self._local_replicas = len(strategy.extended.worker_devices) if _is_multi(strategy) else 1
        self.size = (
            strategy.num_replicas_in_sync // self._local_replicas if _is_multi(strategy) else 1
        )
        self.index = worker_index(strategy)
        self._reducers: dict[int, Callable[[tf.Tensor], tf.Tensor]] = {}

    @property
    def is_chief(self) -> bool:
        """Whether this worker writes the run's files."""
        return self.index == 0

    def gather(self, *values: int) -> list[Sequence[int]]:
        """Returns the `values` of each worker."""
        if self.size == 1:
            return [values]
        table = np.zeros((self.size, len(values)), _WORD)
        table[self.index] = values
        return self._sum(table.reshape(-1)).reshape(table.shape).tolist()

    def any(self, flag: bool) -> bool:
        """Returns whether `flag` is true on some worker."""
        return any(each for (each,) in self.gather(flag))

    def gather_bytes(self, message: bytes) -> list[bytes]:
        """Returns the `message` of each worker."""
        if self.size == 1:
            return [message]
        ends = np.cumsum([length for (length,) in self.gather(len(message))]).tolist()
        if not ends[-1]:
            return [b""] * self.size
        buffer = np.zeros(-(-ends[-1] // _WORD.itemsize) * _WORD.itemsize, np.uint8)
        buffer[ends[self.index] - len(message) : ends[self.index]] = np.frombuffer(
            message, np.uint8
        )
        joined = self._sum(buffer.view(_WORD)).tobytes()
        return [joined[start:end] for start, end in zip([0, *ends], ends, strict=False)]

    def accountant(
        self,
        policy: FaultPolicy | None,
        log: FaultLog | str | os.PathLike[str] | None,
        exclude: Excluded = None,
    ) -> Accountant:
        """Returns the accountant of a run. Every worker learns all faults, and the chief writes."""
        worker, excluded = self.index if self.size > 1 else None, read_excluded(exclude)
        return Accountant(
            policy,
            log if self.is_chief else None,
            worker=worker,
            rename=original_path,
            exclusion=Exclusion(excluded.errors, (row[1:] for row in excluded.listed))
            if excluded
            else None,
        )

    def share_faults(self, accountant: Accountant, stop: TooManyFaults | None = None) -> None:
        """Tells the other workers of new faults, and raises on all if one is past a limit."""
        reasons = [str(stop)] if stop else []
        if self.size > 1:
            news = accountant.news()
            message = json.dumps([news, reasons]).encode() if news or stop else b""
            received = [json.loads(each) for each in self.gather_bytes(message) if each]
            for state in (state for news, _ in received for state in news):
                accountant.set_state(state)
            reasons = [reason for _, reasons in received for reason in reasons]
        if reasons:
            raise TooManyFaults(reasons[0], accountant.faults) from None

    def from_chief(self, message: bytes) -> bytes:
        """Returns the chief's `message`."""
        return self.gather_bytes(message if self.is_chief else b"")[0]

    def _sum(self, words: np.ndarray) -> np.ndarray:
        # A traced collective has one size, so messages are padded to one of a few.
        size = _SMALLEST_MESSAGE
        while size < min(len(words), _LARGEST_MESSAGE):
            size *= 16
        padded = np.pad(words, (0, -len(words) % size)).reshape(-1, size)
        if size not in self._reducers:
            with watch.may_be_slow():
                signature = tf.TensorSpec([size], tf.int64)
                self._reducers[size] = tf.function(self._reduce).get_concrete_function(signature)
        sums = [self._reducers[size](tf.constant(chunk)).numpy() for chunk in padded]
        return np.concatenate(sums)[: len(words)]

    @tf.autograph.experimental.do_not_convert
    def _reduce(self, words: tf.Tensor) -> tf.Tensor:
        def replica() -> tf.Tensor:
            context = tf.distribute.get_replica_context()
            leads = context.replica_id_in_sync_group % self._local_replicas == 0
            return context.all_reduce("SUM", tf.identity(words) * tf.cast(leads, tf.int64))

        return self._strategy.experimental_local_results(self._strategy.run(replica))[0]


def _is_multi(strategy: tf.distribute.Strategy) -> bool:
    return isinstance(strategy, tf.distribute.MultiWorkerMirroredStrategy)
