"""Puts one training run together from its parts, for `fit_robust` and the Learner."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Container, Mapping, Sequence
from typing import Any

import keras

from tfrobust.core.liveness import watch
from tfrobust.core.training.adapters.arguments import adapter_for
from tfrobust.core.training.adapters.epoch_iterator import EpochIterator
from tfrobust.core.training.checkpoint.checkpointer import Checkpointer, shared_seed
from tfrobust.core.training.checkpoint.state import RunState
from tfrobust.core.training.distribute.replicas import Replicas
from tfrobust.core.training.evaluator import Evaluator
from tfrobust.core.training.history import RobustHistory
from tfrobust.core.training.hooks import tolerates_lag, without_second_writers
from tfrobust.core.training.loop import TrainingLoop
from tfrobust.core.training.lowered_rate import RateFactor
from tfrobust.core.training.signals import Signals
from tfrobust.core.training.step.train_step import TrainStep
from tfrobust.core.training.step.trainer import Trainer
from tfrobust.faults import Account, counted


def batches_of(
    data: Sequence[Any],
    account: Account,
    *,
    batch_size: int | None = None,
    steps: int | None = None,
    group: int = 1,
    shuffle: bool | str = False,
) -> EpochIterator:
    """Returns the batches of `x`, `y` and `sample_weight`.

    As in Keras, an epoch of `steps` is a whole number of executions, each a `group` of steps.
    """
    adapter = adapter_for(
        *data, batch_size=batch_size, steps=steps, shuffle=shuffle, account=account
    )
    limit = -(-steps // group) * group if steps else None
    return EpochIterator(adapter, steps=limit, is_training=account.name == "training")


def train(
    replicas: Replicas,
    batches: EpochIterator,
    evaluator: Evaluator | None,
    *,
    callbacks: Sequence[keras.callbacks.Callback],
    epochs: int,
    initial_epoch: int = 0,
    validation_freq: int | Container[int] = 1,
    verbose: int | str = 0,
    batch_size: int | None = None,
    steps_per_epoch: int | None = None,
    class_weight: Mapping[int, float] | None = None,
    checkpoint_dir: str | os.PathLike[str] | None = None,
    checkpoint_every: int | None = None,
    splits: Mapping[str, Sequence[Any]] | None = None,
) -> RobustHistory:
    """Trains the model of `replicas` on `batches`. The keywords are those of `fit_robust`.

    `splits` holds the `x`, `y` and `sample_weight` of `training` and of `validation`, by which the
    checkpoints of a run on other data are refused.
    """
    model, cluster, accountant = (
        replicas.model,
        replicas.cluster,
        batches.adapter.account.accountant,
    )
    signals, history = Signals(), RobustHistory()
    with signals.handled(can_save=checkpoint_dir is not None), contextlib.ExitStack() as stack:
        stack.callback(accountant.log.flush)
        checkpointer, seed = None, shared_seed(cluster) if cluster.size > 1 else None
        if checkpoint_dir is not None:
            settings = {
                "batch_size": batch_size or batches.adapter.batch_size,
                "steps_per_epoch": steps_per_epoch,
                "class_weight": repr(class_weight and sorted(class_weight.items())),
                "the number of workers": cluster.size,
                "the number of replicas": replicas.total,
            }
            checkpointer = Checkpointer(checkpoint_dir, checkpoint_every, cluster, accountant)
            stack.enter_context(checkpointer.opened(model, settings, splits or {}, epochs))
            seed = checkpointer.seed
        stack.enter_context(batches.opened(cluster, seed=seed))
        if evaluator is not None:
            stack.enter_context(evaluator.batches.opened(evaluator.cluster, seed=seed))
        hooks = keras.callbacks.CallbackList(
            [*without_second_writers(callbacks, cluster), history],
            add_progbar=verbose != 0 and cluster.is_chief,
            model=model,
            verbose=verbose,
            epochs=epochs,
            steps=steps_per_epoch or batches.length,
        )
        may_run_ahead = all(map(tolerates_lag, hooks.callbacks))
        train_step = TrainStep(replicas, batches.adapter, class_weight, may_run_ahead=may_run_ahead)
        run = RunState(
            model=model,
            cluster=cluster,
            accountant=accountant,
            trainer=Trainer(train_step, batches.adapter),
            rate=RateFactor(model),
            batches=batches,
            evaluator=evaluator,
            callbacks=hooks.callbacks,
        )
        stack.enter_context(watch.watching())
        TrainingLoop(
            run=run,
            hooks=hooks,
            history=history,
            checkpointer=checkpointer,
            signals=signals,
            epochs=epochs,
            validation_freq=validation_freq,
        ).train(initial_epoch)
    history.faults = accountant.faults
    if cluster.is_chief and (verbose != 0 or (history.faults and accountant.log.echo)):
        steps = counted(sum(counts.steps for counts in history.counts), "step")
        accountant.summarise(f"Trained {steps} in {counted(len(history.counts), 'epoch')}.")
    return history
