"""Removes failed samples from a pipeline, and counts each in the epoch that would have used it.

A pipeline prefetches, caches and shuffles, so a sample may fail long before its epoch. Its loss is
therefore marked on the key of the next good sample, and is counted when that sample is handed out.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from tfrobust.core.guards.fault_relay import FaultRelay
from tfrobust.core.guards.tf_private import local_variable
from tfrobust.core.guards.tfdata.keys import SampleKeys
from tfrobust.core.guards.tfdata.zips import ZipWatch
from tfrobust.faults import SampleId


class Removal:
    """One point in a pipeline where failed samples are removed. tf.data calls its methods.

    Args:
        relay: Where the faults are recorded.
        sample_keys: Turns keys into sample identities, and marks them.
        is_repeated: Whether the input is endless, so that a later sample can always be marked.
        zips: For a `guarded_map` outside `fit_robust`, refuses a loss that would shift a `zip`.

    Attributes:
        is_waiting: Whether some losses have yet to be marked on a good sample.
        keeps_keys: Whether the keys reach the reader. If not, a loss is counted at once.
        is_cut: Whether a later operation, such as `take`, discards some of the samples.
        is_cached: Whether a `cache` follows, so that this runs in the first pass only.
        marked: The losses of this pass that are marked or waiting.
    """

    def __init__(
        self,
        relay: FaultRelay,
        sample_keys: SampleKeys,
        *,
        is_repeated: bool = False,
        zips: ZipWatch | None = None,
    ) -> None:
        self._relay, self._sample_keys = relay, sample_keys
        self._is_repeated, self._zips = is_repeated, zips
        with tf.init_scope(), tf.device("CPU"):
            self.is_waiting = local_variable(tf.constant(False))
        self.keeps_keys = True
        self.is_cut = self.is_cached = self._has_ended = False
        self.marked = self._waiting = self._at_once = 0

    def begin_pass(self) -> None:
        """Resets the counts, unless a filled cache will repeat the last pass."""
        if self.is_cached and self._has_ended:
            self.marked, self._at_once = self.marked + self._at_once, 0
        else:
            self.marked = self._at_once = 0
        self._leave_waiting(0)

    def was_cached_with(self, count: int) -> None:
        """Sets the number of samples that an earlier run lost while it filled the cache."""
        self.marked, self._has_ended = count, True

    def end_pass(self) -> None:
        """Notes that a pass was read to its end."""
        self._has_ended = True

    def of_window(
        self, start: np.int64, keys: np.ndarray, notes: np.ndarray, clears: np.bool_
    ) -> tuple[np.ndarray, np.ndarray]:
        """Records the faults of some samples. Returns the keys and the rows of the good ones."""
        relay, sample_keys = self._relay, self._sample_keys
        kept, lost = np.flatnonzero(notes == b""), np.zeros(len(notes), int)
        if start == 0 == len(kept):
            relay.raise_if_bug([relay.faults_in(note)[0] for note in notes])
        for row in np.flatnonzero(notes).tolist():
            sample = sample_keys.sample(keys[row].tolist())
            lost[row] = relay.record(relay.faults_in(notes[row]), sample, int(start) + row)
        if self._zips:
            self._zips.check(relay.faults_in(b"".join(notes)), is_first=start == 0)
        if clears:
            relay.account.clear(lambda: sample_keys.samples(keys[kept]))
        return self.keys_left(keys, kept, lost), kept

    def of_batch(
        self, size: np.int64, position: np.int64, keys: np.ndarray, note: bytes, is_left: np.bool_
    ) -> np.ndarray:
        """Records the faults of a batch, and returns its keys. `is_left` is false if it is lost."""
        relay, batch = self._relay, SampleId(None, int(position))
        faults = relay.faults_in(note)
        if position == 0 and not is_left:
            relay.raise_if_bug(faults)
        self.add(relay.record(faults, batch, int(position * size)))
        if self._zips:
            self._zips.check(faults, is_first=True)
        if is_left:
            return self.hand_on(keys)
        relay.account.beside("batches").count(batch, faults[0].fault, int(position))
        self._leave_waiting(self._waiting + self._sample_keys.losses_in(keys, is_batch=True))
        return keys

    def keys_left(
        self, keys: np.ndarray, kept: Sequence[int] | np.ndarray, lost: np.ndarray
    ) -> np.ndarray:
        """Returns the `kept` rows of `keys`, marked with how many are `lost` at each row."""
        count = int(lost.sum())
        if not self.keeps_keys:
            self.add(count)
            return keys[np.asarray(kept, int)]
        self.marked += count
        lost[0] += self._waiting
        keys, waiting = self._sample_keys.without(keys, kept, lost, may_wait=self._is_repeated)
        self._leave_waiting(waiting)
        return keys

    def add(self, count: int) -> None:
        """Adds `count` lost samples, to be marked on the next batch."""
        if self.keeps_keys:
            self.marked += count
            self._leave_waiting(self._waiting + count)
        else:
            self._at_once += count
            self._relay.account.leave_out(count)

    def hand_on(self, keys: np.ndarray) -> np.ndarray:
        """Returns the keys of a batch, marked with the losses that are waiting."""
        if not self._waiting:
            return keys
        return self.keys_left(keys, range(len(keys)), np.zeros(len(keys), int))

    def _leave_waiting(self, count: int) -> None:
        if bool(count) != bool(self._waiting):
            self.is_waiting.assign(bool(count))
        self._waiting = count
