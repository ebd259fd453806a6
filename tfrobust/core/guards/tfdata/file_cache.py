"""Counts the samples that a `cache` file lacks, because they failed in the run that filled it."""

from __future__ import annotations

import os

import tensorflow as tf

from tfrobust.core.guards.tfdata.keyed_dataset import KeyedDataset, length_of
from tfrobust.faults import say


def count_missing(keyed: KeyedDataset, prefix: bytes) -> None:
    """If the cache is filled and lacks samples, says so, and counts them in each pass."""
    path, length = os.fsdecode(prefix), length_of(keyed.outline)
    if not (length and keyed.removals and tf.io.gfile.exists(f"{path}.index")) or keyed.batched:
        return
    # Each tensor is named by the number of its element and its place in that.
    names = tf.train.load_checkpoint(path).get_variable_to_dtype_map()
    if (held := len({name.partition("_")[0] for name in names})) < length:
        keyed.removals[-1].was_cached_with(length - held)
        say(
            f"the cache {path} holds {held:,} of {length:,} samples, and the others count as left "
            "out. To read them again, delete its files."
        )
