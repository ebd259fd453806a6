"""What the loop has to know of the callbacks and their hooks."""

from __future__ import annotations

import json
from collections.abc import Sequence

import keras

from tfrobust.core.training.distribute.cluster import Cluster

BEGIN = ("on_batch_begin", "on_train_batch_begin")
END = ("on_batch_end", "on_train_batch_end")

# The attribute in which each of Keras's callbacks that write files keeps its path.
_PATHS = {
    keras.callbacks.ModelCheckpoint: "filepath",
    keras.callbacks.CSVLogger: "filename",
    keras.callbacks.TensorBoard: "log_dir",
}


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


def without_second_writers(
    callbacks: Sequence[keras.callbacks.Callback], cluster: Cluster
) -> list[keras.callbacks.Callback]:
    """Leaves out a worker's callbacks that would write the same files as the chief's."""
    paths = [
        next(
            (str(getattr(each, name)) for kind, name in _PATHS.items() if isinstance(each, kind)),
            "",
        )
        for each in callbacks
    ]
    taken = json.loads(cluster.from_chief(json.dumps(paths).encode()))
    pairs = zip(callbacks, paths, strict=True)
    return [each for each, path in pairs if cluster.is_chief or not (path and path in taken)]
