"""Batches from a `tf.data.Dataset`, rescued, and from arrays."""

from __future__ import annotations

import contextlib
import hashlib
import threading
import weakref
from collections.abc import Generator, Iterator
from typing import Any, TypeAlias

import keras
import numpy as np
import tensorflow as tf

from tfrobust.faults import (
    Account,
    Fault,
    SampleId,
    Stage,
    UsageError,
)
from tfrobust.guards import inspection
from tfrobust.guards.causes import cause_of, is_bug, python_error_name
from tfrobust.guards.joins import ZIP_ADVICE
from tfrobust.guards.keys import identities
from tfrobust.guards.rescue import Rescued, needs_rescue, rescue
from tfrobust.guards.stream import Share, length_of
from tfrobust.liveness import watch
from tfrobust.storage import fingerprint_files
from tfrobust.training.adapters.adapter import Adapter
from tfrobust.training.batches import Batch, size_of

Dataset: TypeAlias = tf.data.Dataset

# A second call with the same data set goes on to new orders, and finds its cache filled.
_RESCUED: weakref.WeakKeyDictionary[Dataset, dict[str, Rescued]] = weakref.WeakKeyDictionary()
_EXAMPLES_TRIED = 100


class DatasetAdapter(Adapter):
    """A pipeline, which is rebuilt with guards unless nothing in it can fail."""

    def __init__(self, dataset: Dataset, account: Account) -> None:
        super().__init__(account)
        self.spec = tf.nest.map_structure(_none_if_absent, dataset.element_spec)
        self.length = length_of(dataset)
        self.batch_size = inspection.batch_size_of(dataset)
        self._dataset = self._batches = dataset
        self._kinds = inspection.kinds_in(dataset)
        self._sources = inspection.sample_sources(dataset)
        self._rescued: Rescued | None = None
        self._has_absent_parts = any(leaf is None for leaf in tf.nest.flatten(self.spec))

    @contextlib.contextmanager
    def opened(self, *, seed: int | None, share: Share | None) -> Iterator[None]:
        for fault in (fault for source in self._sources for fault in source.faults):
            self.account.accountant.record(fault, quiet=True)
        with contextlib.ExitStack() as stack:
            if (rescued := self._rescue(seed, share)) is not None:
                self._rescued, self._batches = rescued, rescued.batches
                self.length, self.divided = rescued.length, rescued.divided
                self.account.total = rescued.total
                for ledger in rescued.ledgers:
                    stack.enter_context(ledger.reporting_to(self.account))
            yield

    def read(self, number: int) -> Iterator[Batch]:
        for source in self._sources:
            source.epoch = number
        samples = tried = 0
        keyed = self._rescued is not None and self._rescued.keyed
        with contextlib.closing(_elements_or_errors(self._batches)) as elements:
            for element in elements:
                if isinstance(element, tf.errors.OpError):
                    self._raise_if_halted()
                    fault = self._explain(element, tried, keyed)
                    self.account.beside("reads").count(SampleId(None, tried), fault, tried)
                    tried += 1
                    continue
                keys, data = (None, element) if self._rescued is None else element
                if self._has_absent_parts:
                    data = tf.nest.map_structure(_none_if_absent, data)
                if size := size_of(data):
                    if keyed and keys is not None and len(keys) == size:
                        yield Batch(data, keys, identities)
                    else:
                        yield Batch(data, range(samples, samples + size))
                samples += size
                tried += size if keyed else 1
        self._raise_if_halted()

    def example(self) -> Batch | None:
        iterator = iter(self._dataset)
        for _ in range(_EXAMPLES_TRIED):
            with contextlib.suppress(tf.errors.OpError, StopIteration):
                data = tf.nest.map_structure(_none_if_absent, next(iterator))
                return Batch(data, range(size_of(data)))
        return None

    def identity(self) -> str:
        sharding = self._dataset.options().experimental_distribute.auto_shard_policy
        if sharding == tf.data.experimental.AutoShardPolicy.OFF or "shard" in self._kinds:
            return ""
        digest = inspection.digest_of(self._dataset, file_names=True)
        files = inspection.files_in(self._dataset)
        if "flat_map" in self._kinds and not files:  # A generator holds nothing to compare.
            example = self.example()
            digest += str(example and example.digest())
        return digest + hashlib.sha256(repr(sorted(files)).encode()).hexdigest()

    def fingerprint(self) -> str:
        files = fingerprint_files(inspection.files_in(self._dataset))
        return files + inspection.digest_of(self._dataset, file_names=False)

    def skip(self, number: int) -> bool:
        if self._sources:
            return True
        if self._kinds & {"repeat", "cache", "opaque", "concatenate"} or inspection.remembers(
            self._dataset
        ):
            return False
        if "shuffle" in self._kinds:
            next(self.read(number), None)
        return True

    def abandon_pass(self) -> None:
        # Each iterator moves a seeded shuffle on by one order, and ours must be those of `fit`.
        if "shuffle" in self._kinds and length_of(self._dataset):
            iter(self._batches)

    def _rescue(self, seed: int | None, share: Share | None) -> Rescued | None:
        must_replay = seed is not None and "shuffle" in self._kinds
        if not (must_replay or needs_rescue(self._dataset)):
            return None
        with watch.patient():
            if seed is not None or share is not None or self._kinds == {"opaque"}:
                return rescue(self._dataset, seed=seed, share=share)
            built = _RESCUED.setdefault(self._dataset, {})
            if self.account.name not in built:
                built[self.account.name] = rescue(self._dataset)
            return built[self.account.name]

    def _raise_if_halted(self) -> None:
        for ledger in self._rescued.ledgers if self._rescued else ():
            if ledger.stop is not None:
                if python_error_name(ledger.stop) == "KeyboardInterrupt":
                    raise KeyboardInterrupt
                raise ledger.stop from None

    def _explain(self, error: tf.errors.OpError, tried: int, keyed: bool) -> Fault:
        """Records an error that no guard caught, or raises it if going on is not safe."""
        if python_error_name(error) == "KeyboardInterrupt":
            raise KeyboardInterrupt from None
        if is_bug(error):
            raise error
        cause, rescued = cause_of(error), self._rescued
        if rescued is not None and isinstance(error, tf.errors.DataLossError):
            damage = [fault for files in rescued.record_files for fault in files.damage()]
        else:
            damage = []
        if "generator_py_func" in error.message:
            lost = "a generator raised, and what it had left to give is lost"
        else:
            lost = "a sample is lost" if keyed else "a batch is lost"
        place = f"after {tried:,} {'samples' if keyed else 'batches'}"
        stage: Stage = "read" if keyed else "batch"
        faults = damage or [
            Fault(code="input_error", stage=stage, message=f"{place}, {lost}: {cause}")
        ]
        for fault in faults:
            self.account.accountant.record(fault)
        self.account.dropped += keyed
        if rescued is not None and rescued.fragile_zip:
            raise UsageError(f"One side of a zip has failed: {cause}\n{ZIP_ADVICE}") from None
        if rescued is not None and rescued.unguarded:
            self.account.accountant.say_once(
                f"this pipeline cannot be rewritten before its {rescued.unguarded[0]} step, so it "
                f"falls back to skipping {'samples' if keyed else 'whole batches'} without naming "
                "their files. To name them, load the files with guarded_map."
            )
        return faults[0]


class ArrayAdapter(DatasetAdapter):
    """Arrays, batched by Keras. Nothing in its pipeline can fail."""

    def __init__(self, dataset: Dataset, arrays: Any, account: Account) -> None:
        super().__init__(dataset, account)
        self._arrays = [leaf for leaf in keras.tree.flatten(arrays) if leaf is not None]
        self.account.total = self._arrays[0].shape[0]

    def identity(self) -> str:
        return self.fingerprint()

    def fingerprint(self) -> str:
        digest = hashlib.sha256()
        for array in self._arrays:
            digest.update(repr(tuple(array.shape)).encode())
            if isinstance(array, (np.ndarray, tf.Tensor)) and np.asarray(array).dtype != object:
                digest.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
        return digest.hexdigest()

    def skip(self, number: int) -> bool:
        return True

    def _rescue(self, seed: int | None, share: Share | None) -> None:
        return None


def _elements_or_errors(dataset: Dataset) -> Generator[Any, None, None]:
    """Yields each element, or the error in its place.

    No traceback may keep the iterator alive: its threads would go on calling Python while the
    interpreter exits, and hang it.
    """
    holder = [iter(dataset)]
    try:
        while True:
            try:
                element = next(holder[0])
            except StopIteration:
                break
            except tf.errors.OpError as error:
                element = error.with_traceback(None)
                element.__context__ = None
            yield element
    except BaseException:
        holder.clear()
        raise
    # Freeing an iterator can wait until tf.data's autotuner next wakes, which may be a minute.
    threading.Thread(target=holder.clear, name="tfrobust-free-iterator").start()


def _none_if_absent(leaf: Any) -> Any:
    absent = (tf.OptionalSpec, tf.experimental.Optional, type(tf.type_spec_from_value(None)))
    return None if isinstance(leaf, absent) else leaf
