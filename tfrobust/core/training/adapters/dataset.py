"""Batches from a `tf.data.Dataset`, which is rebuilt with guards and keys."""

from __future__ import annotations

import contextlib
import glob
import hashlib
import os
import threading
from collections.abc import Generator, Iterator, Sequence
from typing import Any, TypeAlias

import tensorflow as tf

from tfrobust.core.guards import native_log
from tfrobust.core.guards.batch_loader import WorkerShard
from tfrobust.core.guards.causes import (
    explained,
    is_bug,
    may_be_typo,
    python_error_name,
    without_frames,
)
from tfrobust.core.guards.fault_relay import FaultRelay
from tfrobust.core.guards.tf_private import reader_of
from tfrobust.core.guards.tfdata import inspection
from tfrobust.core.guards.tfdata.functions import CALLS_PYTHON, DRAWS
from tfrobust.core.guards.tfdata.keyed_dataset import KeyedDataset, length_of
from tfrobust.core.guards.tfdata.repeat_position import RepeatPosition, use_orders
from tfrobust.core.guards.tfdata.rewriter import PipelineRewriter
from tfrobust.core.guards.tfdata.zips import ZIP_ADVICE
from tfrobust.core.liveness import watch
from tfrobust.core.storage import fingerprint_files
from tfrobust.core.training.adapters.adapter import Adapter
from tfrobust.core.training.adapters.census import census_of_columns
from tfrobust.core.training.adapters.pass_losses import PassLosses
from tfrobust.core.training.adapters.stateless_check import Recurrence
from tfrobust.core.training.batches import Batch, size_of
from tfrobust.faults import Account, SampleId, UsageError
from tfrobust.faults.bias import Census

Dataset: TypeAlias = tf.data.Dataset

_EXAMPLES_TRIED = 100
_LONGEST_FREEING = 2.0


class DatasetAdapter(Adapter):
    """The adapter for a `tf.data` pipeline that the user has built."""

    def __init__(self, dataset: Dataset, account: Account) -> None:
        super().__init__(account)
        self.spec = without_absent(dataset.element_spec)
        self.length = length_of(dataset)
        self.batch_size = next(iter(inspection.settings_in(dataset, "size")), None)
        self._dataset = dataset
        self._kinds = inspection.kinds_in(dataset)
        self._states = inspection.states_in(dataset)
        self._recurrence: Recurrence | None = None
        self._sources = inspection.sample_sources(dataset)
        account.census = self._census

    @contextlib.contextmanager
    def opened(self, *, seed: int | None, share: WorkerShard | None) -> Iterator[None]:
        for fault in (fault for source in self._sources for fault in source.faults):
            self.account.accountant.record(fault, quiet=True)
        with watch.may_be_slow():
            self._rewriter, self._keyed = rewriter, keyed = self._rewritten(seed, share)
        self.length, self.divided = length_of(keyed.outline), rewriter.divided
        self.has_stable_ids = keyed.batched and keyed.stable
        self.account.total, self._share = keyed.total, share or WorkerShard()
        if seed is not None:
            why = inspection.why_read_again(self._dataset) if "repeat" in self._kinds else None
            self.why_read_again = why or "a step in it keeps state"
        if rewriter.repeat_position and CALLS_PYTHON in self._states:
            self._recurrence = Recurrence()
            self.why_read_again = (
                "it calls Python, and its samples were not seen to recur unchanged"
            )
        with contextlib.ExitStack() as stack:
            files = self.files()
            for relay in rewriter.relays:
                stack.enter_context(relay.reporting_to(self.account, files))
            yield

    def read(self, number: int) -> Iterator[Batch]:
        for source in self._sources:
            source.epoch = number
        samples = 0
        has_row_keys, identify = self._keyed.batched, self._keyed.sample_keys.samples
        has_absent_parts = any(leaf is None for leaf in tf.nest.flatten(self.spec))
        losses = PassLosses(self._keyed, self._kinds, self.batch_size)
        elements = elements_or_errors(self._keyed.elements)
        with contextlib.closing(elements), contextlib.closing(losses):
            for element in elements:
                if isinstance(element, tf.errors.OpError):
                    self._raise_if_halted()
                    self._go_on_after(element, losses)
                    continue
                keys, data = element
                data = without_absent(data) if has_absent_parts else data
                losses.before(keys, size := size_of(data))
                if size and has_row_keys and len(keys) == size:
                    batch = Batch(data, keys, identify)
                    if self._recurrence:
                        self._recurrence.see(batch)
                    yield batch
                elif size:
                    self.has_stable_ids = False
                    yield Batch(data, range(samples, samples + size))
                samples += size
            self._raise_if_halted()
            losses.end_pass()

    def example(self) -> Batch | None:
        iterator = iter(self._dataset)
        for _ in range(_EXAMPLES_TRIED):
            with contextlib.suppress(tf.errors.OpError, StopIteration):
                data = without_absent(next(iterator))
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

    def files(self) -> list[str]:
        return inspection.files_in(self._dataset)

    def fingerprint(self) -> str:
        files = fingerprint_files(self.files())
        return files + inspection.digest_of(self._dataset, file_names=False)

    def skip(self, number: int) -> bool:
        if self._sources:
            return True
        if self._kinds & {"opaque", "choose"} or self._states - {DRAWS}:
            return False
        if self._rewriter.shuffles and "repeat" in self._kinds:
            return False
        if inspection.freezes_an_order(self._dataset):
            return False
        for shuffle in self._rewriter.shuffles:
            use_orders(shuffle, 1)
        return True

    def place_after(self, batch: Batch) -> list[int] | None:
        is_known = self._rewriter.repeat_position and not isinstance(batch.keys, range)
        has_state = self._recurrence and not self._recurrence.is_unchanged
        return RepeatPosition.place_of(batch.keys) if is_known and not has_state else None

    def go_to(self, place: list[int]) -> bool | None:
        if self._rewriter.repeat_position is None:
            return None
        self._recurrence = self._recurrence and Recurrence(is_known=True)
        # A worker takes every nth element, so start where its own next element comes first.
        worker, workers = self._share if self.divided else WorkerShard()
        self._rewriter.repeat_position.start_at(
            place[0], place[1] + workers - worker, self._rewriter.shuffles
        )
        return not inspection.draws_unseeded(self._dataset)

    def abandon_pass(self) -> None:
        # Each new iterator advances a seeded shuffle, so make as many as `Model.fit` does.
        if "shuffle" in self._kinds and length_of(self._dataset):
            iter(self._keyed.elements)

    def files_of(self, sample: SampleId) -> Sequence[str]:
        read = inspection.files_read_for(self._dataset, sample.files) if sample.path else ()
        return list(dict.fromkeys([*sample.files, *read]))

    def _census(self) -> Census:
        """Sets that are joined end to end, and the records of files, have no one table."""
        if self._sources:
            return [row for source in self._sources for row in source.census()]
        if self._kinds & {"reader", "flat_map", "choose", "concatenate"}:
            return []
        return census_of_columns(
            [each for each in inspection.arrays_in(self._dataset) if each.ndim]
        )

    def _rewritten(
        self, seed: int | None, share: WorkerShard | None
    ) -> tuple[PipelineRewriter, KeyedDataset]:
        """Rebuilds the pipeline. Without a seed or a share, the result is kept on the data set.

        A second call with the same data set then gets new shuffle orders and a filled cache, as it
        would under Keras.
        """
        is_kept = seed is None and share is None
        built = vars(self._dataset).setdefault("_tfrobust_rewritten", {}) if is_kept else {}
        if self.account.name not in built:
            rewriter = PipelineRewriter(FaultRelay(), seed, share)
            built[self.account.name] = rewriter, rewriter.batches(self._dataset)
        return built[self.account.name]

    def _raise_if_halted(self) -> None:
        for relay in self._rewriter.relays:
            if relay.stop is not None:
                if python_error_name(relay.stop) == "KeyboardInterrupt":
                    raise KeyboardInterrupt
                raise relay.stop from None

    def _go_on_after(self, error: tf.errors.OpError, losses: PassLosses) -> None:
        """Records an error that no guard caught, or raises it if it is not safe to go on."""
        if python_error_name(error) == "KeyboardInterrupt":
            raise KeyboardInterrupt from None
        is_ending = "generator_py_func" in error.message
        if is_bug(error) or (may_be_typo(error) and is_ending and not losses.tried):
            raise error
        native_log.handled(error)
        if isinstance(error, tf.errors.AlreadyExistsError):
            self._refuse_locked_cache()
        rewriter = self._rewriter
        self.has_broken_off |= is_ending
        losses.unguarded(error, is_ending=is_ending)
        if rewriter.has_unguarded_zip:
            cause = explained(error)
            raise UsageError(f"One side of a zip has failed: {cause}\n{ZIP_ADVICE}") from None
        if rewriter.unguarded:
            self.account.accountant.say_once(
                f"this pipeline cannot be rewritten before its {rewriter.unguarded[0]} step, so it "
                f"falls back to skipping {'samples' if self._keyed.batched else 'whole batches'} "
                "without naming their files. To name them, load the files with guarded_map."
            )

    def _refuse_locked_cache(self) -> None:
        for prefix in map(os.fsdecode, inspection.settings_in(self._dataset, "prefix")):
            if locks := tf.io.gfile.glob(glob.escape(prefix) + "_*.lockfile"):
                raise UsageError(
                    f"The cache {prefix} is locked by {locks[0]}. Unless another run is filling "
                    "it, one was killed while it did: delete that file, and run this again."
                ) from None


def elements_or_errors(dataset: Dataset) -> Generator[Any, None, None]:
    """Yields each element, or the error in its place.

    No traceback may keep the iterator alive: its threads would go on calling Python while the
    interpreter exits, and hang it.
    """
    holder = [reader_of(dataset)]
    try:
        while True:
            try:
                element = holder[0]()
            except tf.errors.OutOfRangeError:
                break
            except tf.errors.OpError as error:
                element = without_frames(error)
            yield element
    except BaseException:
        # Freeing it waits for what it is reading ahead, which may be stuck.
        freeing = threading.Thread(target=holder.clear, name="tfrobust-free-iterator", daemon=True)
        freeing.start()
        freeing.join(_LONGEST_FREEING)
        raise
    # Freeing an iterator can wait until tf.data's autotuner next wakes, which may be a minute.
    threading.Thread(target=holder.clear, name="tfrobust-free-iterator").start()


def without_absent(nested: Any) -> Any:
    """Replaces the absent parts of an element or a spec with `None`, as Keras does."""
    absent = (tf.OptionalSpec, tf.experimental.Optional, type(tf.type_spec_from_value(None)))
    return tf.nest.map_structure(lambda leaf: None if isinstance(leaf, absent) else leaf, nested)
