"""`fit_robust`."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Container, Mapping, Sequence
from typing import Any

import keras
import tensorflow as tf

from tfrobust.faults import (
    Accountant,
    Fault,
    FaultLog,
    FaultPolicy,
    UsageError,
    counted,
)
from tfrobust.guards.inspection import share_a_reshuffled_source
from tfrobust.liveness import watch
from tfrobust.training.adapters.arguments import adapter_for, class_weighting, either, split_arrays
from tfrobust.training.adapters.epoch_iterator import EpochIterator
from tfrobust.training.checkpoint.checkpointer import Checkpointer, Run, shared_seed
from tfrobust.training.distribute.replicas import Replicas
from tfrobust.training.evaluator import Evaluator
from tfrobust.training.history import RobustHistory
from tfrobust.training.loop import TrainingLoop
from tfrobust.training.signals import Signals
from tfrobust.training.step.train_step import TrainStep


def fit_robust(
    model: keras.Model,
    dataset: Any = None,
    y: Any = None,
    *,
    policy: FaultPolicy | None = None,
    fault_log: FaultLog | str | os.PathLike[str] | None = None,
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
    if not model.compiled:
        raise UsageError("The model is not compiled. Call model.compile() first.")
    if checkpoint_every is not None and checkpoint_dir is None:
        raise UsageError("checkpoint_every needs a checkpoint_dir to save in.")
    training = (either(dataset, x), y, sample_weight)
    if validation_split and validation_data is None:
        training, validation_data = split_arrays(training, validation_split)
    replicas = Replicas(model)
    cluster, signals, history = replicas.cluster, Signals(), RobustHistory()
    accountant = cluster.accountant(policy, fault_log)

    def feed_of(
        data: tuple[Any, ...], size: int | None, steps: int | None, role: str
    ) -> EpochIterator:
        learns = role == "training"
        source = adapter_for(
            *data,
            batch_size=size,
            steps=steps,
            shuffle=learns and shuffle,
            account=accountant.account(role),
        )
        # As in Keras, an epoch is a whole number of executions.
        limit = steps and -(-steps // model.steps_per_execution) * model.steps_per_execution
        return EpochIterator(source, steps=limit or None, is_training=learns)

    feed = feed_of(training, batch_size, steps_per_epoch, "training")
    validation_feed = None
    if validation_data is not None:
        validation = keras.utils.unpack_x_y_sample_weight(validation_data)
        size = validation_batch_size or batch_size
        validation_feed = feed_of(validation, size, validation_steps, "validation")
        _warn_of_leak(training[0], validation[0], accountant)

    with signals.held_back(), contextlib.ExitStack() as stack:
        checkpointer, seed = None, shared_seed(cluster) if cluster.size > 1 else None
        if checkpoint_dir is not None:
            checkpointer = Checkpointer(checkpoint_dir, checkpoint_every, cluster, accountant)
            stack.enter_context(checkpointer.opened())
            seed = checkpointer.seed
        for each in filter(None, (feed, validation_feed)):
            stack.enter_context(each.opened(cluster, seed=seed))
        given = (
            callbacks.callbacks
            if isinstance(callbacks, keras.callbacks.CallbackList)
            else callbacks
        )
        hooks = keras.callbacks.CallbackList(
            [*(keras.tree.flatten(given) if given else ()), history],
            add_progbar=verbose != 0 and cluster.is_chief,
            model=model,
            verbose=verbose,
            epochs=epochs,
            steps=steps_per_epoch or feed.length,
        )
        weigh = class_weighting(class_weight) if class_weight else lambda data: data
        run = Run(
            model=model,
            train_step=TrainStep(model, replicas, feed.adapter, weigh),
            feed=feed,
            validation_feed=validation_feed,
            callbacks=hooks.callbacks,
        )
        if checkpointer is not None:
            settings = {
                "batch_size": batch_size or feed.adapter.batch_size,
                "steps_per_epoch": steps_per_epoch,
                "class_weight": repr(class_weight and sorted(class_weight.items())),
                "the number of workers": cluster.size,
                "the number of replicas": replicas.total,
            }
            checkpointer.check(run, settings)
        evaluator = None
        if validation_feed is not None:
            evaluator = Evaluator(
                model, replicas, validation_feed, accountant, scores=True, predicts=False
            )
        stack.enter_context(watch.watching())
        TrainingLoop(
            run=run,
            hooks=hooks,
            history=history,
            evaluator=evaluator,
            checkpointer=checkpointer,
            accountant=accountant,
            cluster=cluster,
            signals=signals,
            epochs=epochs,
            validation_freq=validation_freq,
        ).train(initial_epoch)
    history.faults = accountant.faults
    if cluster.is_chief and (verbose != 0 or (history.faults and accountant.log.echo)):
        steps = counted(sum(counts.steps for counts in history.counts), "step")
        accountant.summarise(f"Trained {steps} in {counted(len(history.counts), 'epoch')}.")
    return history


def _warn_of_leak(training: Any, validation: Any, accountant: Accountant) -> None:
    are_pipelines = all(isinstance(each, tf.data.Dataset) for each in (training, validation))
    if are_pipelines and share_a_reshuffled_source(training, validation):
        message = (
            "training and validation are cut with take and skip from a source that reshuffles, "
            "so they leak into each other. Pass shuffle=False to list_files, or "
            "reshuffle_each_iteration=False to shuffle, and shuffle after the cut."
        )
        accountant.record(
            Fault(code="split_leak", severity="warning", stage="check", message=message)
        )
