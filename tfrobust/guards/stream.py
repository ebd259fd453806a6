"""A data set whose elements keep their place when they fail.

Each element is `(key, findings, box)`. The box is an optional value, which is empty once the
sample has failed. An empty box still travels through `shuffle`, `take`, `skip`, `cache` and
`zip`, so a fault changes neither the order nor the pairing of other samples. It is removed,
and entered in the ledger, only where samples are grouped or handed out.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
import tensorflow as tf

from tfrobust.guards.keys import MOST_NAMES, count_names, make_key, names_in
from tfrobust.guards.ledger import Ledger, Population
from tfrobust.guards.shutdown import before_exit

Dataset: TypeAlias = tf.data.Dataset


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


def when_full(boxed: tf.Tensor, make: Callable[[], tf.Tensor]) -> tf.Tensor:
    """Returns the box that `make` builds, or an empty one if `boxed` is empty."""
    return tf.cond(is_full(boxed), make, empty_box)


def boxed_batches(batches: Dataset) -> Dataset:
    """Returns the elements of a stream, from `(keys, batch)` pairs."""

    def wrap(keys: tf.Tensor, values: Any) -> tuple[tf.Tensor, ...]:
        rows = tf.reshape(keys, [-1, keys.shape[-1]])
        # A later guard may take rows out, so their number is left open.
        rows = tf.raw_ops.PlaceholderWithDefault(input=rows, shape=[None, keys.shape[-1]])
        return rows, tf.constant(""), box(values)

    return batches.map(wrap)


@dataclasses.dataclass(frozen=True)
class Share:
    """The part of a data set that one worker of a cluster reads."""

    index: int
    count: int


@dataclasses.dataclass(frozen=True)
class Stream:
    """Boxed elements, and what is known of them.

    Attributes:
        elements: The data set of `(key, findings, box)`.
        spec: The spec of the values in the boxes.
        outline: A data set of the same length if nothing fails. It is never read.
        names: How many places of each key may hold a file name.
        total: How many distinct samples there are, if that is known.
        origin: What the streams of the same samples have in common.
        batch_size: The size of an element that is a batch. Its key has a row for each sample.
        repeated: Whether samples come round again, so that `outline` is not their number.
        guarded: Whether a box may be empty, or hold a value of another shape than `spec`.
        fallible: Whether reading an element may raise, since no guard covers some step.
        shifted: Whether a fault moves later elements forward.
    """

    elements: Dataset
    spec: Any
    outline: Dataset
    names: int
    total: int | None
    origin: object = dataclasses.field(default_factory=object)
    batch_size: int | None = None
    repeated: bool = False
    guarded: bool = False
    fallible: bool = False
    shifted: bool = False

    @property
    def batched(self) -> bool:
        """Whether an element is a batch."""
        return self.batch_size is not None

    @classmethod
    def of(cls, dataset: Dataset, *, fallible: bool) -> Stream:
        """Boxes the elements of `dataset`, and keys them by position and by their strings."""
        spec = dataset.element_spec

        def wrap(position: tf.Tensor, value: Any) -> tuple[tf.Tensor, ...]:
            key = make_key(tf.strings.as_string(position), names_in(value, spec))
            return key, tf.constant(""), box(value)

        elements = dataset.enumerate().map(wrap)
        names = count_names(spec)
        return cls(elements, spec, dataset, names, length_of(dataset), fallible=fallible)

    def then(self, step: Callable[[Dataset], Dataset]) -> Stream:
        """Applies a step that selects or orders elements without looking into them."""
        outline = step(self.outline)
        total = self.total
        if not (self.repeated or self.batched):
            total = length_of(outline) or total
        return dataclasses.replace(self, elements=step(self.elements), outline=outline, total=total)

    def named_by_values(self) -> Stream:
        """Takes file names from the values, if the keys have none: ids may have become paths."""
        if self.names or self.batched or not count_names(self.spec):
            return self

        def rename(key: tf.Tensor, findings: tf.Tensor, boxed: tf.Tensor) -> tuple[tf.Tensor, ...]:
            def named() -> tf.Tensor:
                return make_key(key[0], names_in(unbox(boxed, self.spec), self.spec))

            key_or_same = tf.cond(is_full(boxed), named, lambda: key)
            return tf.ensure_shape(key_or_same, [1 + MOST_NAMES]), findings, boxed

        elements = self.elements.map(rename)
        return dataclasses.replace(self, elements=elements, names=count_names(self.spec))

    def population(self) -> Population:
        """Returns what the faults of this stream are counted among."""
        return Population(self.origin if self.total else object(), self.total, self.batch_size)

    def survivors(self, ledger: Ledger, make: Callable[[tf.Tensor, tf.Tensor], Any]) -> Dataset:
        """Enters all findings in `ledger`, and maps `make` over each key and box that is left."""
        if not self.guarded:
            return self.elements.map(lambda key, _, boxed: make(key, boxed))
        among = self.population()

        @before_exit()
        def enter(position: np.int64, findings: bytes, survives: np.bool_) -> np.bool_:
            ledger.enter(among, int(position), findings, is_lost=not survives)
            return np.True_

        def survives(position: tf.Tensor, element: tuple[tf.Tensor, ...]) -> tf.Tensor:
            _, findings, boxed = element
            entered = tf.cond(
                findings == "",
                lambda: tf.constant(True),
                lambda: tf.reshape(
                    tf.numpy_function(enter, [position, findings, is_full(boxed)], tf.bool), []
                ),
            )
            return tf.logical_and(entered, is_full(boxed))

        elements = self.elements.enumerate().filter(survives)
        return elements.map(lambda _, element: make(element[0], element[2]))

    def keyed_values(self, ledger: Ledger) -> Dataset:
        """Returns the `(key, value)` pair of each survivor."""
        return self.survivors(ledger, lambda key, boxed: (key, unbox(boxed, self.spec)))

    def values(self, ledger: Ledger) -> Dataset:
        """Returns the value of each survivor."""
        return self.survivors(ledger, lambda _, boxed: unbox(boxed, self.spec))


def length_of(dataset: Dataset) -> int | None:
    """Returns the number of elements of `dataset`, if it is finite and known."""
    length = int(dataset.cardinality())
    return length if length >= 0 else None
