"""Every private Keras name that tfrobust uses."""

from __future__ import annotations

from typing import Any

import keras
import tensorflow as tf
from keras.src.trainers.data_adapters import get_data_adapter

# What Keras's callbacks remember from one batch or epoch to the next.
CALLBACK_STATE: dict[type, tuple[str, ...]] = {
    keras.callbacks.EarlyStopping: ("wait", "stopped_epoch", "best", "best_epoch", "best_weights"),
    keras.callbacks.ReduceLROnPlateau: ("wait", "cooldown_counter", "best"),
    keras.callbacks.ModelCheckpoint: (
        "best",
        "_batches_seen_since_last_saving",
        "_last_batch_seen",
    ),
    keras.callbacks.TensorBoard: ("_global_train_batch", "_global_test_batch"),
}


def adapt(
    x: Any, y: Any, sample_weight: Any, *, batch_size: int | None, steps: int | None, shuffle: Any
) -> tf.data.Dataset:
    """Returns the batches that `Model.fit` would make of arrays, or of another library's loader."""
    adapter = get_data_adapter(
        x, y, sample_weight, batch_size=batch_size, steps_per_epoch=steps, shuffle=shuffle
    )
    dataset = adapter.get_tf_dataset()
    if adapter.num_batches is None:
        return dataset
    return dataset.apply(tf.data.experimental.assert_cardinality(adapter.num_batches))


def samples_of_flow(flow: Any, numbers: Any) -> Any:
    """Returns a batch of an image flow."""
    return flow._get_batches_of_transformed_samples(numbers)


def build_symbolically(model: keras.Model, spec: Any) -> None:
    """Creates the variables of a compiled model, its metrics and its optimizer, without a step."""
    model._symbolic_build(data_batch=spec)


def take_initial_epoch(model: keras.Model) -> int | None:
    """Returns the epoch that `BackupAndRestore` asked for, and clears it for later runs."""
    epoch = getattr(model, "_initial_epoch", None)
    model._initial_epoch = None
    return epoch


def variable_index(optimizer: keras.optimizers.Optimizer, variable: Any) -> int:
    """Returns where a variable, or a replica of it, stood among those that `build` was given."""
    return int(optimizer._get_variable_index(variable))


def sublayers(layer: keras.Layer) -> list[keras.Layer]:
    """Returns the layers that a layer holds itself, in the order in which it was given them."""
    return layer.layers if isinstance(layer, keras.Model) else list(layer._layers)


def layers_in(model: keras.Model) -> list[keras.Layer]:
    """Returns a model and every layer in it, at any depth."""
    return list(model._flatten_layers())


def own_variables(layer: keras.Layer, *, seeds: bool = True) -> list[keras.Variable]:
    """Returns the variables of a layer, without those of the layers in it."""
    states = [generator.state for generator in layer._seed_generators] if seeds else []
    return [*layer._trainable_variables, *layer._non_trainable_variables, *states]


def optimized_variables(optimizer: keras.optimizers.Optimizer) -> list[Any]:
    """Returns the variables that an optimizer was built for."""
    return list(optimizer._trainable_variables)


def loss_weights(model: keras.Model) -> Any:
    """Returns the `loss_weights` that a model was compiled with."""
    return getattr(model._compile_loss, "_user_loss_weights", None)


def rate_of(optimizer: keras.optimizers.Optimizer) -> Any:
    """Returns the learning rate as it is held: a variable, a schedule or a function."""
    return optimizer._learning_rate
