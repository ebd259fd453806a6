"""Changes the precision that a built model computes in. Its weights stay float32 throughout."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterable, Iterator
from typing import Any

import keras

from tfrobust.segmentation.networks.scaling import InputScaling


def in_float32(model: keras.Model) -> contextlib.AbstractContextManager[None]:
    """Makes the mixed-precision layers of `model` compute in float32, for the block."""
    mixed = [each for each in _layers(model) if each.dtype_policy.name.startswith("mixed")]
    return _under_policy(mixed, "float32")


def call_in_mixed_precision(model: keras.Model, dtype: str) -> None:
    """Makes calls of `model` compute in `float16` or `bfloat16`, but for scaling and logits.

    Its layers change only during such a call. Another model that shares them therefore predicts,
    saves and exports in float32, and Keras's global policy is never touched.
    """
    kept = _head(model)
    layers = [
        each
        for each in _layers(model)
        if each.dtype_policy.name == "float32"
        and not (each in kept or isinstance(each, InputScaling | keras.Model))
    ]
    call, policies, running = model.call, contextlib.ExitStack(), 0

    @functools.wraps(call)
    def mixed_call(*arguments: Any, **options: Any) -> Any:
        nonlocal running  # The calls of replicas overlap, since they take turns within a step.
        if not running:
            policies.enter_context(_under_policy(layers, f"mixed_{dtype}"))
        running += 1
        try:
            return call(*arguments, **options)
        finally:
            running -= 1
            if not running:
                policies.close()

    model.call = mixed_call


@contextlib.contextmanager
def _under_policy(layers: Iterable[keras.Layer], policy: str) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for layer in layers:
            stack.callback(setattr, layer, "dtype_policy", layer.dtype_policy)
            layer.dtype_policy = policy
        yield


def _layers(model: keras.Layer) -> list[keras.Layer]:
    """Returns `model` and all the layers within it. Each layer keeps a list of those it holds."""
    found = [model]
    for layer in found:
        held = [each for value in vars(layer).values() if isinstance(value, list) for each in value]
        found += dict.fromkeys(e for e in held if isinstance(e, keras.Layer) and e not in found)
    return found


def _head(model: keras.Model) -> list[keras.Layer]:
    """Returns the last layer that has weights, and those after it."""
    head = []
    for layer in reversed(model.layers):
        head += _head(layer) if isinstance(layer, keras.Model) else _layers(layer)
        if layer.weights:
            break
    return head
