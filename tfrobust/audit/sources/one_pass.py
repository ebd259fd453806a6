"""Reads one pass over an input of `fit_robust`, through the adapters that a run uses."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from tfrobust.core.storage import original_path
from tfrobust.faults import Accountant, FaultLog, FaultPolicy, SampleId, UsageError
from tfrobust.faults.exclusion import Exclusion

if TYPE_CHECKING:
    from tfrobust.core.training.batches import Batch

MOST_UNCOUNTED = 500_000

_ROWS_AT_ONCE = 256
_BATCHES_REMEMBERED = 3
_ENDLESS = "Give the audit one pass: drop repeat(), or use take() or itertools.islice."


class OnePass:
    """The batches of an input, without the samples that a run would leave out.

    Attributes:
        account: Knows the samples that failed.
        note: How an endless input was ended, if it was.
    """

    def __init__(self, data: Any, exclusion: Exclusion) -> None:
        import keras
        import tensorflow as tf

        from tfrobust.core.training.run import batches_of

        policy, log = FaultPolicy(1.0, sys.maxsize), FaultLog(echo=False)
        accountant = Accountant(policy, log, rename=original_path, exclusion=exclusion)
        self.account, self.note = accountant.account("training"), ""
        is_batched = isinstance(data, tf.data.Dataset | keras.utils.PyDataset | Iterator)
        parts = (
            keras.utils.unpack_x_y_sample_weight(data)
            if isinstance(data, tuple)
            else (data, None, None)
        )
        self._is_endless = (
            isinstance(data, tf.data.Dataset) and data.cardinality() == tf.data.INFINITE_CARDINALITY
        )
        self._may_be_endless = is_batched and not isinstance(data, tf.data.Dataset)
        try:
            self._batches = batches_of(
                parts, self.account, batch_size=None if is_batched else _ROWS_AT_ONCE
            )
        except (ValueError, AttributeError) as error:
            if is_batched or isinstance(error, UsageError):
                raise
            raise UsageError(
                f"Cannot audit this {type(data).__name__} ({error}). Give a folder, a tf.data "
                "pipeline, a PyDataset, a generator, or a tuple of arrays."
            ) from None

    def __iter__(self) -> Iterator[Batch]:
        from tfrobust.core.training.distribute.cluster import Cluster

        with self._batches.opened(Cluster(), seed=None):
            self._batches.begin_epoch()
            batches = iter(self._batches.next, None)
            if self._is_endless:
                yield from self._until_all_are_seen(batches)
            elif self._may_be_endless and self._batches.length is None:
                yield from self._until_it_recurs(batches)
            else:
                yield from batches

    def _until_all_are_seen(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        total, seen, read = self.account.total, set[SampleId](), 0
        if not (total and self._batches.adapter.has_stable_ids):
            raise UsageError(f"The data set never ends, and does not list its samples. {_ENDLESS}")
        self.note = "Chosen: one pass, since the data set never ends"
        for batch in batches:
            new = {sample: row for row, sample in enumerate(batch.samples) if sample not in seen}
            seen.update(new)
            read += batch.size
            if new:
                yield batch if len(new) == batch.size else batch.take(sorted(new.values()))
            if len(seen) + len(self.account.bad_samples()) >= total or read > 3 * total:
                return

    def _until_it_recurs(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        """Ends where a few batches in a row hold only samples that have been seen."""
        from tfrobust.audit.sources.rows import row_digests

        seen, held, read = set[bytes](), [], 0
        for batch in batches:
            digests = row_digests(batch.data, batch.size)
            held.append(batch)
            if not (all(digests) and seen.issuperset(digests)):
                yield from held
                held = []
            elif len(held) == _BATCHES_REMEMBERED:
                self.note = "Chosen: one pass, since the samples began to recur"
                return
            seen.update(digests)
            if (read := read + batch.size) > MOST_UNCOUNTED:
                raise UsageError(
                    f"The input has not ended after {MOST_UNCOUNTED:,} samples. {_ENDLESS}"
                )
        yield from held
