"""A checkpoint folder is kept for the run that made it, and what is in it is not lost."""

import errno
import functools
import json
import os
from pathlib import Path

import keras
import numpy as np
import pytest
from keras.optimizers.schedules import CosineDecay

from tests.core.training.test_resume import At, Crash
from tfrobust import FaultPolicy, TooManyFaults, UsageError, fit_robust
from tfrobust.core.storage import LEASE_NAME, InUse
from tfrobust.core.training.checkpoint import checkpointer, description

X = np.random.default_rng(0).normal(size=(32, 2)).astype("float32")
L2 = keras.regularizers.L2


class Block(keras.layers.Layer):
    def __init__(self, rate):
        super().__init__()
        self.dropout = keras.layers.Dropout(rate)

    def call(self, x):
        return self.dropout(x)

    def get_config(self):
        return {}


class Subclass(keras.Model):
    def __init__(self, beta):
        super().__init__()
        self.beta, self.block = beta, Block(0.1)
        self.block.owners = [self.block]
        self.compile("sgd", "mse")

    def get_config(self):
        return {"beta": self.beta}


def scaled(factor):
    return lambda true, predicted: factor * keras.losses.huber(true, predicted)


def made(*layers, loss="mse", optimizer="sgd", loss_weights=None, **dense):
    model = keras.Sequential([keras.Input((2,)), *layers, keras.layers.Dense(2, **dense)])
    model.compile(optimizer, loss, loss_weights)
    return model


SETTINGS = {
    "regularizer": lambda n: made(kernel_regularizer=[None, L2(0.1)][n]),
    "its strength": lambda n: made(kernel_regularizer=L2(0.1 * (n + 1))),
    "activity": lambda n: made(activity_regularizer=L2(0.1 * (n + 1))),
    "any activity": lambda n: made(activity_regularizer=[None, L2(0.1)][n]),
    "subclass": lambda n: Subclass(beta=n + 1.0),
    "constraint": lambda n: made(kernel_constraint=keras.constraints.MaxNorm(n + 1)),
    "initializer": lambda n: made(kernel_initializer=["he_normal", "zeros"][n]),
    "activation": lambda n: made(activation=keras.layers.LeakyReLU(0.1 * (n + 1))),
    "inner layer": lambda n: made(Block(0.1 * (n + 1))),
    "closure": lambda n: made(loss=scaled(n + 1)),
    "partial": lambda n: made(loss=functools.partial(keras.losses.huber, delta=n + 1)),
    "loss weights": lambda n: made(loss_weights=[n + 1]),
    "inner optimizer": lambda n: made(
        optimizer=keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(momentum=0.5 * n))
    ),
    "schedule": lambda n: made(optimizer=keras.optimizers.SGD(CosineDecay(0.1, 9, alpha=0.1 * n))),
}


def differences(one, other):
    then, now = (description.describe(each, {}) for each in (one, other))
    return description.differences(json.loads(json.dumps(then)), now)


@pytest.mark.parametrize("setting", SETTINGS)
def test_a_setting_is_told_apart_and_the_same_model_is_not(setting):
    make = SETTINGS[setting]
    assert differences(make(0), make(1)) and differences(make(1), make(0))
    assert not differences(make(1), make(1))


def test_a_schedule_may_grow_with_the_epochs():
    models = (made(optimizer=keras.optimizers.SGD(CosineDecay(0.1, steps))) for steps in (9, 18))
    assert not differences(*models)


def fit(model, folder, rows=slice(16), **options):
    options = {"batch_size": 8, "checkpoint_dir": folder, "verbose": 0, **options}
    return fit_robust(model, X[rows], X[rows], **options)


def rate(model):
    return pytest.approx(float(model.optimizer.learning_rate.numpy()))


def test_another_fold_is_refused_unless_the_same_model_goes_on_with_it(tmp_path):
    fit(model := made(), tmp_path)
    with pytest.raises(UsageError, match=r"training data is not the same.*new checkpoint folder"):
        fit(made(), tmp_path, slice(16, 32))
    fit(model, tmp_path, slice(16, 32))
    assert int(model.optimizer.iterations) == 4


def test_a_subset_that_each_epoch_draws_anew_resumes_within_the_first_epoch(tmp_path):
    class Subset(keras.utils.PyDataset):
        def __init__(self, first):
            super().__init__()
            self.chosen = np.arange(first, first + 16)

        def __len__(self):
            return 4

        def __getitem__(self, number):
            return (X[self.chosen[number::4]],) * 2

        def on_epoch_end(self):
            self.chosen = (self.chosen + 16) % 32

    options = {"checkpoint_dir": tmp_path, "checkpoint_every": 1, "verbose": 0}
    with pytest.raises(Crash):
        fit_robust(made(), Subset(0), callbacks=[At(2)], **options)
    assert list(tmp_path.glob("*.zip"))
    assert fit_robust(made(), Subset(16), **options).epoch == [0]
    assert fit_robust(made(), Subset(16), epochs=2, **options).epoch == [0, 1]


def test_a_rate_that_is_lowered_between_two_calls_begins_a_stage(tmp_path):
    def script(*callbacks):
        fit(model := made(), tmp_path)
        model.optimizer.learning_rate = 0.1 * model.optimizer.learning_rate
        fit(model, tmp_path, epochs=3, initial_epoch=1, callbacks=callbacks)
        return model

    with pytest.raises(Crash):
        script(At(3))
    model = script(counter := At(99))
    assert (rate(model), int(model.optimizer.iterations), 99 - counter.left) == (1e-3, 6, 2)


def test_after_an_interruption_only_a_rate_that_was_set_by_hand_is_kept(tmp_path, capsys):
    def halve(*_):
        model.optimizer.learning_rate = model.optimizer.learning_rate / 2

    model, halving = made(), keras.callbacks.LambdaCallback(on_epoch_begin=halve)
    with pytest.raises(Crash):
        fit(model, tmp_path, epochs=2, callbacks=[halving, At(2)])
    assert rate(model) == 0.0025
    with pytest.raises(Crash):
        fit(model, tmp_path, epochs=2, callbacks=[At(1)])
    assert rate(model) == 0.005
    model.optimizer.learning_rate = 0.02
    assert fit(model, tmp_path, epochs=2).epoch == [0, 1]
    assert rate(model) == 0.02 and "learning rate 0.02, in place of" in capsys.readouterr().err
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    loaded.optimizer.learning_rate = 1e-4
    fit(loaded, tmp_path, epochs=3)
    assert rate(loaded) == 1e-4


@pytest.mark.parametrize("trouble", ["read", "short read", "listing"])
def test_checkpoints_that_cannot_be_read_are_waited_for_and_kept(tmp_path, monkeypatch, trouble):
    def flaky(path):
        if str(path).startswith(str(tmp_path)) and failures:
            failures.pop()
            if trouble == "short read":
                return real(path)[:-1]
            raise OSError(errno.EIO, "Input/output error")
        return real(path)

    fit(made(), tmp_path, epochs=3)
    sound = set(tmp_path.iterdir())
    owner, name = (os, "scandir") if trouble == "listing" else (Path, "read_bytes")
    real, failures = getattr(owner, name), [1] * 999
    monkeypatch.setattr(owner, name, flaky)
    with pytest.raises(TooManyFaults, match="holds the checkpoints"):
        fit(made(), tmp_path, epochs=4, policy=FaultPolicy(outage_seconds=0.1))
    failures[3:] = []
    assert set(tmp_path.iterdir()) == sound
    history = fit(made(), tmp_path, epochs=3, callbacks=[counter := At(0)])
    assert [fault.code for fault in history.faults] == ["outage"] and not counter.fired


def test_a_later_format_is_refused_and_kept(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(checkpointer, "FORMAT_VERSION", 99)
        fit(made(), tmp_path)
    before = set(tmp_path.iterdir())
    with pytest.raises(UsageError, match="newer tfrobust"):
        fit(made(), tmp_path, epochs=9)
    assert set(tmp_path.iterdir()) == before


def test_a_run_that_has_lost_its_lease_stops_without_saving(tmp_path):
    rival = json.dumps({"id": "theirs", "pid": 7, "host": "other"})
    takeover = At(2, lambda: (tmp_path / LEASE_NAME).write_text(rival))
    with pytest.raises(InUse, match=r"taken over by .* on other"):
        fit(made(), tmp_path, epochs=9, callbacks=[takeover])
    assert len(list(tmp_path.glob("*.zip"))) == 1
    assert (tmp_path / LEASE_NAME).read_text() == rival
