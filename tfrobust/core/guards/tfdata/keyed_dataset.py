"""A data set in which each element has a key, and a failed element keeps its place.

An element is `(key, value)` until it meets a guard, and `(key, note, box)` from there on:

- The key is an integer that identifies the sample. See `keys.py`.
- The note is a string that stands for the sample's faults. It is empty for a good sample.
- The box is a TensorFlow optional that holds the value. It is empty for a failed sample.

A failed element still passes through `shuffle`, `take`, `skip`, `cache` and `zip`, so it changes
neither the order nor the pairing of the others. It is removed, and its faults are recorded, only
where samples are batched or handed out.

Boxing takes longer than a small sample's own work. So small values of a fixed shape are "bare": the
element is `(key, note, value)`, and a failed value is all zeros.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
import tensorflow as tf

from tfrobust.core.guards.fault_relay import FaultRelay
from tfrobust.core.guards.tf_private import inline_cond, inline_map
from tfrobust.core.guards.tfdata.keys import KEYS_IN_A_SOURCE, Listing, SampleKeys, could_name_files
from tfrobust.core.guards.tfdata.pipeline_ops import PipelineOp, labelled
from tfrobust.core.guards.tfdata.removal import Removal
from tfrobust.core.guards.tfdata.zips import ZipWatch

Dataset: TypeAlias = tf.data.Dataset

WINDOW = 16
_MOST_BARE_BYTES = 2**14


def flatten(value: Any) -> list[tf.Tensor]:
    """Returns the plain tensors of a nested value, or the specs of a nested spec."""
    return [part for part in tf.nest.flatten(value, expand_composites=True) if part is not None]


def pack(spec: Any, parts: list[tf.Tensor]) -> Any:
    """Reverses `flatten`."""
    if not tf.executing_eagerly():
        for part, part_spec in zip(parts, flatten(spec), strict=True):
            part.set_shape(part_spec.shape)
    return tf.nest.pack_sequence_as(spec, parts, expand_composites=True)


def box(value: Any) -> tf.Tensor:
    """Wraps a nested value in a scalar, without copying it."""
    return tf.raw_ops.OptionalFromValue(components=flatten(value))


def empty_box() -> tf.Tensor:
    """Returns the box of a sample that has failed."""
    return tf.raw_ops.OptionalNone()


def blank(spec: Any, *, is_bare: bool) -> Any:
    """Returns what stands for a sample that has failed: zeros, or an empty box."""
    if not is_bare:
        return empty_box()
    return tf.nest.map_structure(lambda leaf: tf.zeros(leaf.shape, leaf.dtype), spec)


def is_full(boxed: tf.Tensor) -> tf.Tensor:
    """Returns whether a box holds a value."""
    return tf.raw_ops.OptionalHasValue(optional=boxed)


def contents(boxed: tf.Tensor, spec: Any) -> list[tf.Tensor]:
    """Returns the tensors in a box, trusting none of the shapes that `spec` declares."""
    types = [part.dtype for part in flatten(spec)]
    shapes = [tf.TensorShape(None)] * len(types)
    return tf.raw_ops.OptionalGetValue(optional=boxed, output_types=types, output_shapes=shapes)


def unbox(boxed: tf.Tensor, spec: Any) -> Any:
    """Returns the value in a box."""
    return pack(spec, contents(boxed, spec))


def can_be_bare(spec: Any) -> bool:
    """Returns whether values of `spec` are small, and can be stacked.

    None may be empty, since `unbatch` crashes TensorFlow 2.17 on rows without elements.
    """
    leaves = tf.nest.flatten(spec)
    return (
        all(
            type(leaf) is tf.TensorSpec
            and leaf.shape.num_elements()
            and leaf.dtype not in (tf.variant, tf.resource)
            for leaf in leaves
        )
        and sum(leaf.shape.num_elements() * leaf.dtype.size for leaf in leaves) <= _MOST_BARE_BYTES
    )


def fixed_rows(spec: Any) -> int | None:
    """Returns the number of rows that `spec` fixes for all its tensors, if it does."""
    sizes = {
        leaf.shape[0] if type(leaf) is tf.TensorSpec and leaf.shape.rank else None
        for leaf in tf.nest.flatten(spec)
    }
    return sizes.pop() if len(sizes) == 1 else None


def take_rows(stacked: Any, rows: Any) -> Any:
    """Returns some rows of each of the nested tensors."""
    return tf.nest.map_structure(lambda leaf: tf.gather(leaf, rows), stacked)


def with_keys(dataset: Dataset, first_key: Any) -> Dataset:
    """Returns `(key, element)` pairs, with keys counted up from `first_key`."""
    keys = Dataset.range(first_key, first_key + KEYS_IN_A_SOURCE)
    return labelled(
        Dataset.zip((keys, dataset)), PipelineOp("opaque")
    )  # So that it is not taken for a zip of the user's.


def length_of(dataset: Dataset) -> int | None:
    """Returns the number of elements of `dataset`, if it is finite and known."""
    length = int(dataset.cardinality()) if tf.executing_eagerly() else -1
    return length if 0 <= length < KEYS_IN_A_SOURCE else None


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class KeyedDataset:
    """A data set of keyed elements, and what is known about them.

    Attributes:
        elements: The data set.
        spec: The spec of the values.
        outline: A data set with the length that `elements` has if nothing fails. It is never read.
        relay: Where faults are recorded.
        sample_keys: Turns keys into sample identities.
        total: The number of distinct samples, if it is known.
        batch_size: The batch size, if elements are batches. A batch has a key for each row.
        named: Whether the keys stand for files.
        has_records: Whether each key stands for a part of a file, such as a record or a line.
        stable: Whether a key stands for the same sample in every pass.
        repeated: Whether samples repeat, so that the length of `outline` is not their number.
        guarded: Whether elements have notes. A boxed value may have another shape than `spec`.
        bare: Whether guarded values are bare, and not boxed.
        chunks: The same elements stacked in chunks of any length, if they were made that way.
        fallible: Whether reading an element may raise, because some operation has no guard.
        shifted: Whether failed samples have been removed, which moves later ones forward.
        removals: The points so far at which failed samples are removed.
        zips: For a `guarded_map` outside `fit_robust`, what keeps a later `zip` in step.
    """

    elements: Dataset
    spec: Any
    outline: Dataset
    relay: FaultRelay
    sample_keys: SampleKeys
    total: int | None
    batch_size: int | None = None
    named: bool = False
    has_records: bool = False
    stable: bool = False
    repeated: bool = False
    guarded: bool = False
    bare: bool = False
    chunks: Dataset | None = None
    fallible: bool = False
    shifted: bool = False
    removals: tuple[Removal, ...] = ()
    zips: ZipWatch | None = None

    @property
    def batched(self) -> bool:
        """Whether an element is a batch."""
        return self.batch_size is not None

    @property
    def key_shape(self) -> tf.TensorShape:
        """The shape of one sample's key: a scalar, or a vector after a `zip` of files."""
        return self.elements.element_spec[0].shape[int(self.batched) :]

    def replace(self, **changes: Any) -> KeyedDataset:
        """Returns a copy with other attributes."""
        outdated: dict[str, Any] = {"chunks": None} if "elements" in changes else {}
        return dataclasses.replace(self, **(outdated | changes))

    def then(self, op: Callable[[Dataset], Dataset]) -> KeyedDataset:
        """Applies an operation that selects or orders elements without looking into them."""
        outline, total = op(self.outline), self.total
        if not (self.repeated or self.batched):
            total = length_of(outline) or total
        return self.replace(elements=op(self.elements), outline=outline, total=total)

    def boxed(self) -> KeyedDataset:
        """Returns a copy whose values are in boxes."""
        if not self.guarded:
            elements = inline_map(self.elements, lambda key, value: (key, "", box(value)))
            return self.replace(elements=elements, guarded=True)

        def packed(key: tf.Tensor, note: tf.Tensor, value: Any) -> tuple[tf.Tensor, ...]:
            choices = tf.stack([empty_box(), box(value)])
            return key, note, tf.gather(choices, tf.cast(note == "", tf.int32))

        return (
            self.replace(elements=inline_map(self.elements, packed), bare=False)
            if self.bare
            else self
        )

    def stacked(self, size: int) -> Dataset:
        """Returns the elements in stacks of `size`."""
        if self.chunks is None or self.fallible:
            return self.grouped(self.elements, size)
        return self.chunks.rebatch(size)

    def grouped(
        self, elements: Dataset, size: int, group: Callable[[Dataset], Dataset] | None = None
    ) -> Dataset:
        """Batches `elements`, which derive from this data set, with `group` or with `batch`."""
        group = group or (lambda each: each.batch(size))
        if not self.fallible or size == 1:
            return group(elements)
        # `batch` throws away the elements that it holds when its input raises. This keeps them.
        return elements.group_by_window(
            lambda *_: tf.constant(0, tf.int64), lambda _, window: group(window), size
        )

    def named_by_values(self) -> KeyedDataset:
        """If the keys name no files, replaces them with keys of the paths in each element."""
        if self.named or self.batched or not could_name_files(self.spec):
            return self
        listing, relay = Listing(), self.relay
        first_key = self.sample_keys.add(listing)

        def enlist(key: np.ndarray, *leaves: np.ndarray) -> np.ndarray:
            if (place := listing.add(leaves)) is None:
                return key
            relay.outages.watch(listing.files(place))
            return np.where(key < 0, key, first_key + place)

        def rename(key: tf.Tensor, note: tf.Tensor, boxed: tf.Tensor) -> tuple[tf.Tensor, ...]:
            def named() -> tf.Tensor:
                leaves = [each for each in contents(boxed, self.spec) if each.dtype != tf.variant]
                call = self.relay.callback(enlist)
                return tf.reshape(tf.numpy_function(call, [key, *leaves], tf.int64), key.shape)

            return inline_cond(is_full(boxed), named, lambda: key), note, boxed

        elements = inline_map(self.boxed().elements, rename)
        return self.replace(elements=elements, named=True, guarded=True, bare=False)

    def removal(self) -> Removal:
        """Returns a new `Removal`. The caller must add it to `removals`."""
        return Removal(self.relay, self.sample_keys, is_repeated=self.repeated, zips=self.zips)

    def without_failed(self, window: int = WINDOW, *, clears: bool = False) -> KeyedDataset:
        """Records all faults, and returns the elements that did not fail, without notes.

        Args:
            window: How many elements are checked together.
            clears: Whether to report the good samples to the account. Otherwise the training loop
                does that.
        """
        removal = self.removal()
        left = self.replace(removals=(*self.removals, removal), shifted=True)
        if self.batched:
            return left.replace(elements=self._good_batches(removal))
        stacks = self._good_stacks(removal, window, clears)
        return left.replace(elements=stacks.unbatch(), chunks=stacks)

    def good_samples(self, window: int = WINDOW, *, clears: bool = False) -> KeyedDataset:
        """Does what `without_failed` does, and unboxes the values."""
        if not self.guarded:
            return self
        left = self.without_failed(window, clears=clears)
        return left.replace(guarded=False, bare=False) if self.bare else left.unboxed()

    def unboxed(self) -> KeyedDataset:
        """Turns `(key, box)` elements into `(key, value)`."""
        elements = inline_map(self.elements, lambda key, boxed: (key, unbox(boxed, self.spec)))
        return self.replace(elements=elements, guarded=False)

    def losing_keys(self) -> KeyedDataset:
        """Prepares for an operation that drops the keys: losses are then counted at once."""
        for removal in self.removals:
            removal.keeps_keys = False
        return self

    def values(self) -> KeyedDataset:
        """Returns a copy whose elements are the values of the good samples, without keys."""
        left = self.good_samples(clears=True).losing_keys()
        return left.replace(elements=inline_map(left.elements, lambda _, value: value))

    def _good_stacks(self, removal: Removal, window: int, clears: bool) -> Dataset:
        def settle(number: tf.Tensor, elements: tuple[tf.Tensor, ...]) -> tuple[tf.Tensor, ...]:
            keys, notes, values = elements

            def entered() -> tuple[tf.Tensor, ...]:
                call = self.relay.callback(removal.of_window)
                inputs = [number * window, keys, notes, clears]
                left, kept = tf.numpy_function(call, inputs, [tf.int64, tf.int64])
                left.set_shape([None, *keys.shape[1:]])
                kept.set_shape([None])
                return left, take_rows(values, kept)

            if clears:
                return entered()
            is_clean = tf.reduce_all(notes == "") & ~removal.is_waiting
            return inline_cond(is_clean, lambda: (keys, values), entered)

        return inline_map(self.stacked(window).enumerate(), settle)

    def _good_batches(self, removal: Removal) -> Dataset:
        def settle(position: tf.Tensor, element: tuple[tf.Tensor, ...]) -> tuple[Any, ...]:
            keys, note, boxed = element

            def entered() -> tf.Tensor:
                inputs = [self.batch_size, position, keys, note, is_full(boxed)]
                left = tf.numpy_function(self.relay.callback(removal.of_batch), inputs, tf.int64)
                return tf.ensure_shape(left, keys.shape)

            is_clean = (note == "") & ~removal.is_waiting
            return inline_cond(is_clean, lambda: keys, entered), boxed

        judged = inline_map(self.elements.enumerate(), settle)
        return judged.filter(lambda _, boxed: is_full(boxed))
