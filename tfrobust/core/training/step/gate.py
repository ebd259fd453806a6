"""Makes an optimizer's assignments conditional, so that XLA can update its slots in place.

Choosing between the old and the new values afterwards would need both to be in memory.
"""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf

_ASSIGNMENTS: dict[str, Callable[[Any, Any], Any]] = {
    "assign": lambda _, value: value,
    "assign_add": operator.add,
    "assign_sub": operator.sub,
}


@contextlib.contextmanager
def gated(optimizer: keras.optimizers.Optimizer, passes: tf.Tensor) -> Iterator[set[int]]:
    """Within the block, `optimizer` changes its slots only if `passes`.

    Yields a set that ends up with the ids of the slots that need no other guard. Weights are not
    among them, since weight decay and constraints assign to those directly.
    """
    slots = {id(each.value) for each in optimizer.variables}
    guarded: set[int] = set()
    scattered: set[int] = set()

    def assign(name: str, original: Callable[..., None], variable: Any, value: Any) -> None:
        own = variable.value if isinstance(variable, keras.Variable) else variable
        if id(own) in slots and not isinstance(value, tf.IndexedSlices):
            old = tf.convert_to_tensor(own)
            own.assign(tf.where(passes, _ASSIGNMENTS[name](old, value), old))
            guarded.add(id(own))
        else:
            scattered.add(id(own))
            original(variable, value)

    with contextlib.ExitStack() as stack:
        for name in _ASSIGNMENTS:
            vars(optimizer)[name] = functools.partial(assign, name, getattr(optimizer, name))
            stack.callback(vars(optimizer).pop, name)
        yield guarded
    guarded -= scattered
