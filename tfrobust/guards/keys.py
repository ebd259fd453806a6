"""What identifies a sample as it travels through a pipeline: its position and its files."""

from __future__ import annotations

import dataclasses
import os
import re
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tfrobust.faults import SampleId

MOST_NAMES = 4
_LONGEST_NAME = 4096
_FILE_NAME = re.compile(r"(\w+://.+|.*[/\\].*\.\w{1,8}|\S+\.[A-Za-z]\w{0,7})")


@dataclasses.dataclass(frozen=True)
class SampleKey:
    """A sample's position in its source, and the files that it names."""

    position: int
    paths: tuple[str, ...] = ()

    @classmethod
    def parse(cls, key: Sequence[bytes]) -> SampleKey:
        """Reads the value of a key tensor. Strings that do not name a file are passed over."""
        names = (os.fsdecode(name) for name in key[1:] if name)
        return cls(int(key[0]), tuple(dict.fromkeys(name for name in names if is_path(name))))

    def as_row(self) -> list[bytes]:
        """Reverses `parse`."""
        names = [*map(os.fsencode, self.paths), *[b""] * MOST_NAMES]
        return [b"%d" % self.position, *names[:MOST_NAMES]]

    @property
    def id(self) -> SampleId:
        """Its identity."""
        if self.paths:
            return SampleId(self.paths[0], None, self.paths[1:])
        return SampleId(None, self.position)


def identities(keys: tf.Tensor) -> list[SampleId]:
    """Reads the keys of a batch."""
    return [SampleKey.parse(list(row)).id for row in np.asarray(keys)]


def is_path(name: str) -> bool:
    """Returns whether a string in a sample is the name of a file, present or not."""
    if any(character < " " for character in name):
        return "\0" not in name and os.path.isfile(name)
    return bool(_FILE_NAME.fullmatch(name)) or os.path.isfile(name)


def paths_of(keys: Iterable[SampleKey]) -> tuple[str, ...]:
    """Returns the files of all `keys`, each once."""
    return tuple(dict.fromkeys(path for key in keys for path in key.paths))


def count_names(spec: Any) -> int:
    """Returns how many strings of an element of `spec` could name files."""
    return min(sum(_names_in(leaf) for leaf in tf.nest.flatten(spec)), MOST_NAMES)


def names_in(value: Any, spec: Any) -> list[tf.Tensor]:
    """Returns the strings of an element that could name files."""
    names = []
    for leaf, leaf_spec in zip(tf.nest.flatten(value), tf.nest.flatten(spec), strict=True):
        if count := _names_in(leaf_spec):
            names += tf.unstack(tf.reshape(leaf, [count]))
    return [tf.strings.substr(name, 0, _LONGEST_NAME) for name in names[:MOST_NAMES]]


def make_key(position: tf.Tensor, names: Sequence[tf.Tensor]) -> tf.Tensor:
    """Returns the key tensor of a sample. `position` is a decimal string."""
    names = list(names[:MOST_NAMES])
    return tf.stack([position, *names, *[""] * (MOST_NAMES - len(names))])


def _names_in(spec: Any) -> int:
    if not isinstance(spec, tf.TensorSpec) or spec.dtype != tf.string:
        return 0
    count = spec.shape.num_elements()
    return count if count and count <= MOST_NAMES else 0
