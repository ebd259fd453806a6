"""Gives keys to the elements that a pipeline starts from."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import numpy as np
import tensorflow as tf

from tfrobust.core.guards.batch_loader import BatchLoader, WorkerShard
from tfrobust.core.guards.fault_relay import FaultRelay
from tfrobust.core.guards.tf_private import inline_map
from tfrobust.core.guards.tfdata.keyed_dataset import KeyedDataset, length_of, with_keys
from tfrobust.core.guards.tfdata.keys import SampleKeys, rows_of
from tfrobust.core.guards.tfdata.pipeline_ops import PipelineOp
from tfrobust.core.guards.tfdata.record_files import RecordFormat
from tfrobust.core.guards.tfdata.records import Records
from tfrobust.core.guards.tfdata.removal import Removal
from tfrobust.faults import SampleId

Dataset: TypeAlias = tf.data.Dataset


class Sources:
    """Gives keys to the sources of one pipeline.

    Attributes:
        next_position: The position of the next source's first sample. Sources are numbered on from
            each other.
        is_paired: Whether the source being built is one side of a `zip`.
        outer: While the function of a `flat_map` is traced, its input and the current key.
    """

    def __init__(self, relay: FaultRelay) -> None:
        self.next_position = 0
        self.is_paired = False
        self.outer: tuple[KeyedDataset, tf.Tensor] | None = None
        self._relay, self._sample_keys = relay, SampleKeys()
        self._first_keys: dict[Dataset, int] = {}

    @contextlib.contextmanager
    def within(self, outer: KeyedDataset, key: tf.Tensor) -> Iterator[None]:
        """Marks a block whose sources are built inside a `flat_map`, from the element `key`."""
        around, self.outer = self.outer, (outer, key)
        try:
            yield
        finally:
            self.outer = around

    def counted(
        self, dataset: Dataset, identify: Callable[[int], SampleId] | None = None, **known: Any
    ) -> KeyedDataset:
        """Keys the elements of any data set by position. `identify` names a position's sample."""
        if self.outer is not None:
            return self._parts(dataset, *self.outer, fallible=known.get("fallible", False))
        total, start = length_of(dataset), self.next_position
        if dataset not in self._first_keys:
            by_position = identify or (lambda place: SampleId(None, start + place))
            self._first_keys[dataset] = self._sample_keys.add(by_position)
            self.next_position += total or 0
        return self._keyed(with_keys(dataset, self._first_keys[dataset]), dataset, total, **known)

    def counted_anew(self, keyed: KeyedDataset) -> KeyedDataset:
        """Replaces the keys of `keyed` with each element's position in the pass."""
        first_key = self._sample_keys.add(lambda place: SampleId(None, place))
        elements = inline_map(
            with_keys(keyed.elements, first_key), lambda key, old: (key, *old[1:])
        )
        return keyed.replace(
            elements=elements, total=None, named=False, has_records=False, stable=False
        )

    def memory(self, dataset: Dataset, op: PipelineOp) -> KeyedDataset:
        """Keys tensors in memory: by the files that they name, or else by position."""
        columns = op.settings["tensors"] if "rows" in op.settings and not self.outer else ()
        identify = rows_of(columns, distinct=self.is_paired)
        return self.counted(dataset, identify, named=bool(identify), stable=True)

    def reader(self, dataset: Dataset, op: PipelineOp) -> KeyedDataset:
        """Keys the records or lines of files."""
        form, spec = RecordFormat(**op.settings["format"]), dataset.element_spec
        records = Records(form, spec, self._relay, self._sample_keys, is_paired=self.is_paired)
        flags = dict.fromkeys(("named", "has_records", "stable", "guarded", "bare"), True)
        chunks = records.of(op.settings["names"])
        keyed = self._keyed(chunks.unbatch(), dataset, None, chunks=chunks, **flags)
        return keyed.replace(spec=spec)

    def loader(self, given: BatchLoader, share: WorkerShard) -> KeyedDataset:
        """Keys the batches of our own loader, or one worker's part of each."""
        loader = BatchLoader(given.source, given.size, self._relay, share)
        first_key = self._sample_keys.add(given.source.identify)
        removal = Removal(self._relay, self._sample_keys)
        batches = loader.as_dataset(
            lambda numbers: removal.hand_on(first_key + numbers), removal.add
        )
        flags = dict.fromkeys(("named", "stable", "repeated", "shifted"), True)
        outline = Dataset.range(loader.length)
        keyed = self._keyed(batches, outline, given.source.total, batch_size=loader.size, **flags)
        return keyed.replace(removals=(removal,))

    def _parts(
        self, parts: Dataset, outer: KeyedDataset, key: tf.Tensor, *, fallible: bool
    ) -> KeyedDataset:
        """Keys elements inside a `flat_map`: as items of the outer file, or by the outer key."""
        if not outer.named or outer.has_records:
            pairs = Dataset.zip((Dataset.from_tensors(key).repeat(), parts))
            return self._keyed(pairs, parts, None, fallible=fallible)
        sample_keys, first_keys = self._sample_keys, dict[SampleId, int]()

        def first_key(key: np.int64) -> np.int64:
            whole = sample_keys.sample(int(key))
            if whole not in first_keys:
                is_file = whole.path is not None and whole.item is None
                first_keys[whole] = sample_keys.add(
                    lambda n: whole._replace(item=n) if is_file else whole
                )
            return np.int64(first_keys[whole])

        first = tf.reshape(tf.numpy_function(self._relay.callback(first_key), [key], tf.int64), [])
        flags = {"named": True, "has_records": True, "stable": outer.stable, "fallible": fallible}
        return self._keyed(with_keys(parts, first), parts, None, **flags)

    def _keyed(
        self, pairs: Dataset, outline: Dataset, total: int | None, **known: Any
    ) -> KeyedDataset:
        known.update(relay=self._relay, sample_keys=self._sample_keys)
        spec = pairs.element_spec[1]
        return KeyedDataset(elements=pairs, spec=spec, outline=outline, total=total, **known)
