"""What the loop has to know of the callbacks' hooks for each batch."""

from __future__ import annotations

from collections.abc import Sequence

import keras

BEGIN = ("on_batch_begin", "on_train_batch_begin")
END = ("on_batch_end", "on_train_batch_end")


def overrides(callback: keras.callbacks.Callback, hooks: Sequence[str]) -> bool:
    """Returns whether `callback` does anything in one of `hooks`."""
    functions = (
        (getattr(callback, hook), getattr(keras.callbacks.Callback, hook)) for hook in hooks
    )
    return any(getattr(own, "__func__", None) is not default for own, default in functions)


def tolerates_lag(callback: keras.callbacks.Callback) -> bool:
    """Returns whether later steps may begin before `callback` has heard how one ended."""
    is_keras_own = type(callback).__module__.startswith("keras.")
    return (
        getattr(callback, "async_safe", False)
        or getattr(callback, "tolerates_lag", False)
        or (is_keras_own and getattr(callback, "save_freq", None) == "epoch")
        or type(callback) in (keras.callbacks.ProgbarLogger, keras.callbacks.TensorBoard)
        or not overrides(callback, (*BEGIN, *END))
    )
