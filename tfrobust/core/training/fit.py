"""`fit_robust`."""

from __future__ import annotations

import os
from collections.abc import Container, Mapping, Sequence
from typing import Any

import keras
import tensorflow as tf

from tfrobust.core.guards.tfdata.inspection import share_a_reshuffled_source
from tfrobust.core.storage.excluded import Excluded
from tfrobust.core.training.adapters.arguments import either, require_keras_3, split_arrays
from tfrobust.core.training.distribute.replicas import Replicas
from tfrobust.core.training.evaluator import Evaluator
from tfrobust.core.training.history import RobustHistory
from tfrobust.core.training.run import batches_of, train
from tfrobust.core.training.step.evaluation_step import KerasEvaluationStep
from tfrobust.faults import FaultLog, FaultPolicy, UsageError


def fit_robust(
    model: keras.Model,
    dataset: Any = None,
    y: Any = None,
    *,
    policy: FaultPolicy | None = None,
    fault_log: FaultLog | str | os.PathLike[str] | None = None,
    exclude: Excluded = None,
    checkpoint_dir: str | os.PathLike[str] | None = None,
    checkpoint_every: int | None = None,
    x: Any = None,
    batch_size: int | None = None,
    epochs: int = 1,
    verbose: int | str = "auto",
    callbacks: Sequence[keras.callbacks.Callback] | keras.callbacks.CallbackList | None = None,
    validation_split: float = 0.0,
    validation_data: Any = None,
    shuffle: bool | str = True,
    class_weight: Mapping[int, float] | None = None,
    sample_weight: Any = None,
    initial_epoch: int = 0,
    steps_per_epoch: int | None = None,
    validation_steps: int | None = None,
    validation_batch_size: int | None = None,
    validation_freq: int | Container[int] = 1,
) -> RobustHistory:
    """Trains as `model.fit` does, but a fault costs only the sample or step that it touched.

    ```python
    history = fit_robust(model, dataset, epochs=20, validation_data=validation)
    for fault in history.faults:
        print(fault.path, fault.message)
    ```

    A sample that fails to load is left out of its batch. A step that raises, runs out of memory,
    or makes the loss or any variable non-finite is rolled back. A bug is raised as it is.

    Args:
        model: A compiled model. If it was built in a strategy's scope, that strategy is used.
        dataset: Any input that `Model.fit` takes.
        y: The targets, for arrays.
        policy: The limits on faults.
        fault_log: A `FaultLog`, or the path of a JSON Lines file.
        exclude: A fault log, an audit, the file of either, or paths. Those samples are left out,
            and count toward no limit.
        checkpoint_dir: A local or remote folder. A run that finds checkpoints there goes on from
            the last saved step.
        checkpoint_every: The number of steps between saves. By default, one is made about every
            minute. One is always made at the end of an epoch.

    The other arguments are those of `Model.fit`.

    Returns:
        A Keras `History` that also has `faults`, and the `counts` of each epoch.

    Raises:
        TooManyFaults: Past a limit of `policy`, or after an epoch with no good step.
        UsageError: If the arguments or the checkpoints cannot be used.
    """
    require_keras_3(model)
    if not model.compiled:
        raise UsageError("The model is not compiled. Call model.compile() first.")
    if checkpoint_every is not None and checkpoint_dir is None:
        raise UsageError("checkpoint_every needs a checkpoint_dir to save in.")
    training = (either(dataset, x), y, sample_weight)
    if validation_split and validation_data is None:
        training, validation_data = split_arrays(training, validation_split)
    replicas = Replicas(model)
    accountant = replicas.cluster.accountant(policy, fault_log, exclude)
    group = model.steps_per_execution
    batches = batches_of(
        training,
        accountant.account("training"),
        batch_size=batch_size,
        steps=steps_per_epoch,
        group=group,
        shuffle=shuffle,
    )
    evaluator, splits = None, {"training": training}
    if validation_data is not None:
        splits["validation"] = validation = keras.utils.unpack_x_y_sample_weight(validation_data)
        held_out = batches_of(
            validation,
            accountant.account("validation"),
            batch_size=validation_batch_size or batch_size,
            steps=validation_steps,
            group=group,
        )
        step = KerasEvaluationStep(replicas, held_out.adapter, scores=True, predicts=False)
        evaluator = Evaluator(step, held_out, replicas.cluster)
        _refuse_leak(training[0], validation[0])
    if isinstance(callbacks, keras.callbacks.CallbackList):
        callbacks = callbacks.callbacks
    return train(
        replicas,
        batches,
        evaluator,
        callbacks=keras.tree.flatten(callbacks) if callbacks else [],
        epochs=epochs,
        initial_epoch=initial_epoch,
        validation_freq=validation_freq,
        verbose=verbose,
        batch_size=batch_size,
        steps_per_epoch=steps_per_epoch,
        class_weight=class_weight,
        checkpoint_dir=checkpoint_dir,
        checkpoint_every=checkpoint_every,
        splits=splits,
    )


def _refuse_leak(training: Any, validation: Any) -> None:
    are_pipelines = all(isinstance(each, tf.data.Dataset) for each in (training, validation))
    if are_pipelines and share_a_reshuffled_source(training, validation):
        raise UsageError(
            "Training and validation are cut from a source that reshuffles, so the validation "
            "samples would leak into training. Pass shuffle=False to list_files, or "
            "reshuffle_each_iteration=False to shuffle, and shuffle again after take and skip."
        )
