"""Keeps each row of a stateful model in its place when others are left out."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

import keras
import numpy as np

from tfrobust.core.training import keras_private
from tfrobust.core.training.batches import Batch


def is_stateful(model: keras.Model) -> bool:
    """Returns whether each row of a batch goes on from the same row of the last."""
    return any(getattr(each, "stateful", False) is True for each in keras_private.layers_in(model))


@contextlib.contextmanager
def in_place(
    model: keras.Model, batch: Batch, places: Sequence[int] | None, slots: int
) -> Iterator[Batch]:
    """Gives a stateful model `slots` rows, among which those of `batch` have their `places`.

    Copies fill the gaps, whose streams then get back the state that they had before the block.
    """
    if not (places and is_stateful(model)):
        yield batch
        return
    gaps = np.setdiff1d(range(slots), places)
    order = np.empty(slots, int)
    order[list(places)], order[gaps] = range(batch.size), np.resize(range(batch.size), len(gaps))
    layers = (each for each in keras_private.layers_in(model) if getattr(each, "stateful", False))
    states = (state for each in layers for state in keras.tree.flatten(getattr(each, "states", ())))
    before = [(each, np.array(each)) for each in states if isinstance(each, keras.Variable)]
    yield batch.take(order.tolist())
    for state, old in before:
        if old.shape[:1] == (slots,):
            old[list(places)] = np.asarray(state)[list(places)]
            state.assign(old)
