"""Finite damage is caught, a lasting change is accepted, and a run that diverges says so."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from tests.core.training.builders import assert_same_state, dense, errors, rows
from tfrobust import FaultLog, FaultPolicy, TooManyFaults, UsageError, fit_robust

IN_ORDER = {"batch_size": 8, "shuffle": False, "verbose": 0}


def linear(optimizer="adam", loss="mse", **options):
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(4)])
    model.compile(optimizer, loss, **{"jit_compile": False, **options})
    return model


def normalized(**options):
    """No layer comes before the normalization, so a huge row harms its statistics alone."""
    keras.utils.set_random_seed(0)
    layers = keras.layers.BatchNormalization(), keras.layers.Dense(4)
    model = keras.Sequential([keras.Input((4,)), *layers])
    model.compile("adam", "mse", **{"jit_compile": False, **options})
    return model


def bounded(targets, outputs):
    return tf.reduce_mean(tf.sin(outputs - targets), axis=-1)


DAMAGE = {
    "the change of": (normalized, lambda x, y: (x, np.ones_like(x))),
    "the loss": (linear, lambda x, y: (x, x)),
    "the norm of the gradients": (lambda **o: linear(loss=bounded, **o), lambda x, y: (x, 0 * x)),
}


@pytest.mark.parametrize(
    "options", [{}, {"jit_compile": True}, {"steps_per_execution": 4}], ids=str
)
@pytest.mark.parametrize("sign", DAMAGE)
@pytest.mark.sampled(4)
def test_a_huge_row_is_named_and_leaves_no_trace(sign, options):
    make, pair = DAMAGE[sign]
    models = []
    for factor in (1e6, np.nan):
        x, y = rows(200)
        x[171] *= factor
        models.append(make(**options))
        history = fit_robust(models[-1], *pair(x, y), **IN_ORDER)
        assert errors(history) == [("spike" if factor == 1e6 else "non_finite", 171)]
        assert factor != 1e6 or history.faults[0].message.startswith(sign)
    assert_same_state(*models)


@pytest.mark.parametrize("batch_size", [4, 16])
@pytest.mark.sampled(2)
def test_a_huge_row_in_the_very_first_batch_is_named(batch_size):
    models = dense(), dense()
    for model, factor, code in zip(models, (1e6, np.nan), ("spike", "non_finite"), strict=True):
        x, y = rows(32)
        x[2] *= factor
        history = fit_robust(model, x, y, **{**IN_ORDER, "batch_size": batch_size})
        assert errors(history) == [(code, 2)]
    assert_same_state(*models)


def test_the_test_can_be_turned_off():
    x, y = rows(200)
    x[171] *= 1e6
    assert not fit_robust(dense(), x, y, policy=FaultPolicy(spike_factor=None), **IN_ORDER).faults


@pytest.mark.parametrize("batch_size", [8, 1])
def test_a_whole_batch_that_spikes_once_is_left_out(batch_size):
    x, _ = rows(200)
    x[160 : 160 + batch_size] *= 1e4
    history = fit_robust(linear(), x, x, **{**IN_ORDER, "batch_size": batch_size})
    assert errors(history) == [("spike", row) for row in range(160, 160 + batch_size)]
    assert history.counts[0].samples == 200 - batch_size


def test_a_lasting_change_of_the_data_costs_one_warning_and_no_step():
    x, _ = rows(320)
    x[160:] *= 1e3
    expected, model = linear(), linear()
    expected.fit(x, x, epochs=2, **IN_ORDER)
    history = fit_robust(model, x, x, epochs=2, **IN_ORDER)
    assert [(f.code, f.severity, f.step) for f in history.faults] == [("spike", "warning", 20)]
    assert_same_state(model, expected)


def test_a_lasting_change_of_the_loss_costs_one_warning_and_no_step():
    weight, (x, _) = tf.Variable(1.0), rows(240)
    model = linear(
        loss=lambda goal, outputs: weight * keras.losses.mean_squared_error(goal, outputs)
    )
    raiser = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda step, logs: step == 19 and weight.assign(1e5)
    )
    history = fit_robust(model, x, x, callbacks=[raiser], **IN_ORDER)
    assert [(f.code, f.severity, f.step) for f in history.faults] == [("spike", "warning", 20)]
    assert history.counts[0].steps == 30


def test_a_rare_and_heavily_weighted_class_after_a_loss_near_zero_is_no_spike():
    x, y = np.ones((400, 4), "float32"), np.zeros(400, "int32")
    y[-3] = 1
    model = linear(keras.optimizers.Adam(0.3), keras.losses.SparseCategoricalCrossentropy(True))
    losses = []
    spy = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda _, logs: losses.append(logs["loss"])
    )
    options = {**IN_ORDER, "batch_size": 1, "class_weight": {1: 1000}, "callbacks": [spy]}
    assert fit_robust(model, x, y, **options).faults == []
    assert losses[-3] > 1000 * losses[-4]


X = rows(128)[0]


def test_a_diverged_run_blames_no_sample_and_goes_on_at_a_lower_rate(tmp_path):
    def train(rate):
        model = linear(keras.optimizers.SGD(rate))
        return fit_robust(model, X, X, epochs=8, checkpoint_dir=tmp_path, **IN_ORDER)

    with pytest.raises(TooManyFaults, match=r"(?s)diverged.*Lower the learning rate") as stop:
        train(5.0)
    assert [f.severity for f in stop.value.faults if f.code == "diverged"] == ["error"]
    assert {fault.item for fault in stop.value.faults} == {None}
    assert train(0.2).history["loss"][-1] < 1e-3
    with pytest.raises(UsageError, match="first learning rate"):
        train(0.1)


RATES = {
    "variable": lambda: (keras.optimizers.SGD(10.0), []),
    "schedule": lambda: (
        keras.optimizers.SGD(keras.optimizers.schedules.ExponentialDecay(10.0, 1000, 0.9)),
        [],
    ),
    "callback": lambda: (
        keras.optimizers.SGD(),
        [keras.callbacks.LearningRateScheduler(lambda epoch: 10.0)],
    ),
}


@pytest.mark.parametrize("kind", RATES)
@pytest.mark.sampled(3)
def test_rewinds_halve_the_rate_until_the_run_holds(kind, tmp_path):
    optimizer, callbacks = RATES[kind]()
    model, policy = linear(optimizer), FaultPolicy(max_rewinds=5)
    history = fit_robust(model, X, X, epochs=22, policy=policy, callbacks=callbacks, **IN_ORDER)
    rewinds = [fault.severity for fault in history.faults if fault.code == "diverged"]
    assert set(rewinds) == {"warning"}
    assert float(optimizer.learning_rate) == pytest.approx(10 / 2 ** len(rewinds), rel=0.05)
    assert history.history["loss"][-1] < 1e-3
    model.save(tmp_path / "model.keras")
    keras.saving.load_model(tmp_path / "model.keras")


def test_a_rewind_goes_back_to_a_late_healthy_state():
    model = linear(keras.optimizers.SGD(0.2))
    wrecker = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda epoch, logs: (
            epoch == 5 and model.weights[0].assign(np.full((4, 4), 1e30))
        )
    )
    policy = FaultPolicy(max_rewinds=1)
    history = fit_robust(model, X, X, epochs=7, policy=policy, callbacks=[wrecker], **IN_ORDER)
    assert [fault.code for fault in history.faults] == ["non_finite"] * 10 + ["diverged"]
    assert history.history["loss"][-1] < 1e-3


class Killed(BaseException):
    pass


@pytest.mark.parametrize("fault", [3, 8, "diverged"])
@pytest.mark.sampled(3)
def test_a_run_that_is_killed_while_it_diverges_ends_as_the_undisturbed_one(fault, tmp_path):
    class Kills(FaultLog):
        def record(self, new, **options):
            if fault in (len(self), new.code):
                raise Killed
            return super().record(new, **options)

    def train(folder, log):
        model = linear(keras.optimizers.SGD())
        rate = keras.callbacks.LearningRateScheduler(lambda epoch: 0.2 if epoch < 3 else 12.0)
        options = {"callbacks": [rate], "policy": FaultPolicy(max_rewinds=6), "fault_log": log}
        options |= {"checkpoint_dir": tmp_path / folder, "checkpoint_every": 3, **IN_ORDER}
        faults = fit_robust(model, X, X + 1, epochs=7, **options).faults
        return model, [(each.code, each.item, each.epoch, each.step) for each in faults]

    expected, undisturbed = train("undisturbed", None)
    with pytest.raises(Killed):
        train("killed", Kills())
    model, resumed = train("killed", None)
    assert resumed == undisturbed and {item for _, item, *_ in resumed} == {None}
    assert_same_state(model, expected)


@pytest.mark.parametrize("batch_size", [8, 1])
@pytest.mark.parametrize("is_wrecked", [True, False])
@pytest.mark.sampled(2)
def test_the_first_step_after_a_resume_is_judged_as_any_other(is_wrecked, batch_size, tmp_path):
    def train(folder, *, is_killed=False):
        def begin(epoch, logs):
            if epoch == 1 and is_killed:
                raise Killed
            if epoch == 1 and is_wrecked:
                model.weights[0].assign(np.full((4, 4), 1e30))

        class Batches(keras.utils.PyDataset):
            num_batches = 16

            def __getitem__(self, number):
                x = X[number * batch_size :][:batch_size]
                y = x.copy()
                y[0] *= 1e30 if number == 0 and epochs[-1:] == [1] and not is_wrecked else 1
                return x, y

        model, epochs = linear(), []
        hooks = begin, lambda epoch, logs: epochs.append(epoch)
        options = {"callbacks": [keras.callbacks.LambdaCallback(each) for each in hooks]}
        options |= {"checkpoint_dir": tmp_path / folder, "policy": FaultPolicy(max_rewinds=1)}
        history = fit_robust(model, Batches(), epochs=2, shuffle=False, verbose=0, **options)
        return [(each.code, each.item, each.step) for each in history.faults]

    undisturbed = train("undisturbed")
    assert undisturbed[-1][:2] == (("diverged", None) if is_wrecked else ("non_finite", 0))
    with pytest.raises(Killed):
        train("killed", is_killed=True)
    assert train("killed") == undisturbed
