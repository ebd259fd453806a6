"""What is only unusual is trained on and scored. Each case stands beside the fault it resembles."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from tests.core.training.builders import assert_same_state, errors, rows
from tfrobust import FaultLog, FaultPolicy, evaluate_robust, fit_robust, predict_robust
from tfrobust.core.training.distribute.strategies import create_strategy

IN_ORDER = {"batch_size": 8, "shuffle": False, "verbose": 0}
X = rows(320)[0]
LATE = [171, 203, 290]


def regressor(*layers, optimizer="adam", loss="mse", **options):
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((4,)), *layers, keras.layers.Dense(1)])
    model.compile(optimizer, loss, **{"jit_compile": False, **options})
    return model


def with_values(array, index, values):
    array = np.array(array, "float32")
    array[index] = values
    return array


def as_keras(make, x, y, **options):
    """Returns the faults of a run that has ended on the weights of `Model.fit`."""
    expected, model, options = make(), make(), {**IN_ORDER, **options}
    expected.fit(x, y, **options)
    history = fit_robust(model, x, y, **options)
    for ours, theirs in zip(model.get_weights(), expected.get_weights(), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-5, atol=1e-6, equal_nan=False)
    assert errors(history) == []
    return history.faults


def mirrored():
    with create_strategy("mirrored").scope():
        return regressor()


RARE = with_values(np.zeros(320), LATE, [2000, 90_000, 3000])
RUNS = {
    "graph": (regressor, {}),
    "xla": (lambda: regressor(jit_compile=True), {}),
    "executions": (lambda: regressor(steps_per_execution=4), {}),
    "replicas": (mirrored, {}),
    "batches of one": (regressor, {"batch_size": 1}),
}


@pytest.mark.parametrize("kind", RUNS)
def test_the_first_large_target_is_released_when_the_second_comes(kind, tmp_path):
    (make, options), log = RUNS[kind], tmp_path / "faults.jsonl"
    history = fit_robust(make(), X, RARE, epochs=2, fault_log=log, **{**IN_ORDER, **options})
    assert [counts.samples for counts in history.counts] == [319, 320]
    assert [(fault.code, fault.severity) for fault in FaultLog(log)] == [("spike", "warning")]
    assert history.faults == list(FaultLog(log)) and "sample 171" in history.faults[0].message


def test_a_generator_and_whole_steps_take_large_targets_too():
    batches = ((X[n : n + 8], RARE[n : n + 8]) for _ in range(2) for n in range(0, 320, 8))
    history = fit_robust(regressor(), batches, epochs=2, steps_per_epoch=40, verbose=0)
    assert (errors(history), history.counts[1].samples) == ([], 320)
    policy = FaultPolicy(isolate=False)
    history = fit_robust(regressor(), X, RARE, epochs=2, policy=policy, **IN_ORDER)
    assert [counts.samples for counts in history.counts] == [312, 320]


@pytest.mark.parametrize("last_step", [23, 28])
def test_a_resumed_run_releases_as_the_undisturbed_one(last_step, tmp_path):
    def kill(step, logs):
        if step == last_step:
            raise InterruptedError

    expected, model, log = regressor(), regressor(), tmp_path / "faults.jsonl"
    fit_robust(expected, X, RARE, epochs=2, **IN_ORDER)
    options = {"checkpoint_dir": tmp_path / "run", "checkpoint_every": 11, "fault_log": log}
    killer = keras.callbacks.LambdaCallback(on_train_batch_end=kill)
    with pytest.raises(InterruptedError):
        fit_robust(regressor(), X, RARE, epochs=2, callbacks=[killer], **options, **IN_ORDER)
    killer.on_train_batch_end = lambda step, logs: None
    history = fit_robust(model, X, RARE, epochs=2, callbacks=[killer], **options, **IN_ORDER)
    assert errors(history) == [] and {fault.severity for fault in FaultLog(log)} == {"warning"}
    assert_same_state(model, expected)


INVALID = {
    "a lone target": (X, with_values(X[:, 0], 171, 1e5), [171]),
    "absurd targets": (X, with_values(X[:, 0], LATE, 1e12), LATE),
    "targets that overflow": (X, with_values(X[:, 0], LATE, 1e30), LATE),
    "an absurd target among rare ones": (X, with_values(RARE, 250, 1e14), [250]),
    "a NaN beside a rare target": (with_values(X, 202, np.nan), RARE, [202]),
    "rows in other units": (with_values(X, LATE, 1e5 * X[LATE]), X[:, 0], LATE),
    "cells of a dense feature": (with_values(X, (LATE, 1), 1e6), X[:, 0], LATE),
}


@pytest.mark.parametrize("kind", INVALID)
@pytest.mark.sampled(3)
def test_invalid_values_stay_out(kind):
    x, y, bad = INVALID[kind]
    history = fit_robust(regressor(), x, y, epochs=3, **IN_ORDER)
    assert [item for _, item in errors(history)] == bad
    assert history.counts[-1].dropped_samples == len(bad)


def test_a_large_target_that_recurs_is_data_even_if_it_looks_like_a_fill_value():
    history = fit_robust(regressor(), X, 9999 * np.float32(RARE > 0), epochs=2, **IN_ORDER)
    assert [counts.samples for counts in history.counts] == [319, 320] and not errors(history)


def test_a_sparse_feature_with_large_values_is_data():
    x = with_values(X * [1, 0, 1, 1], (LATE, 1), 5e4)
    history = fit_robust(regressor(), x, X[:, 0], epochs=2, **IN_ORDER)
    assert [counts.samples for counts in history.counts] == [319, 320] and not errors(history)


HARDER = np.where((np.arange(320) > 160) & (np.arange(320) % 3 == 0), 1, 0)
SOUND = {
    "harder inputs": (X * (1 + 60 * HARDER[:, None]), X[:, 0], {}),
    "harder targets": (X, X[:, 0] + 1e4 * HARDER, {}),
    "sample weights": (X, X[:, 0], {"sample_weight": 1 + 9e6 * HARDER}),
    "class weights": (X, np.int32(RARE > 0), {"class_weight": {0: 1, 1: 1e9}}),
}


@pytest.mark.parametrize("kind", SOUND)
@pytest.mark.sampled(2)
def test_large_losses_of_sound_samples_cost_one_warning_and_nothing_else(kind):
    x, y, options = SOUND[kind]
    assert [fault.code for fault in as_keras(regressor, x, y, **options)] == ["spike"]


class Inverse(keras.metrics.Sum):
    def update_state(self, true, predicted, sample_weight=None):
        super().update_state(1 / keras.ops.sum(true))


@pytest.mark.parametrize("jit_compile", [False, True])
@pytest.mark.sampled(2)
def test_a_metric_that_is_not_finite_gets_one_warning(jit_compile):
    def hamming_loss(true, predicted):
        return keras.ops.sum(true * predicted) / keras.ops.sum(true)

    def make():
        return regressor(metrics=[hamming_loss, Inverse("inverse")], jit_compile=jit_compile)

    y = np.float32(RARE > 0)
    faults = as_keras(make, X, y, epochs=2, validation_data=(X, y))
    assert [fault.message.split()[2] for fault in faults] == ["hamming_loss", "inverse"]


@pytest.mark.costly
def test_a_metric_that_raises_costs_no_sample_and_hides_no_bad_label():
    def train(labels, metrics):
        keras.utils.set_random_seed(0)
        model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(3)])
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True, ignore_class=255)
        model.compile("adam", loss, metrics=metrics, jit_compile=False)
        return model, fit_robust(model, X, labels, **IN_ORDER)

    def cost(true, predicted):
        return tf.gather([1.0, 2.0, 3.0], tf.cast(true, tf.int32))

    labels = with_values(np.arange(320) % 3, LATE, 255)
    (model, history), (expected, _) = train(labels, [cost]), train(labels, [])
    assert [(fault.code, fault.severity) for fault in history.faults] == [("step_error", "warning")]
    np.testing.assert_allclose(model.get_weights()[0], expected.get_weights()[0], rtol=1e-5)
    history = train(with_values(labels, 20, 7), [cost])[1]
    assert errors(history) == [("step_error", 20)]


def masked(true, predicted):
    is_known = tf.math.is_finite(true)
    return tf.where(is_known, predicted[:, 0] - tf.where(is_known, true, 0.0), 0.0) ** 2


def bins():
    numbers = keras.layers.Discretization([-1.0, 0.0, 1.0])
    return [numbers, keras.layers.Embedding(4, 2), keras.layers.Flatten()]


HARMLESS = {
    "unread": (np.nan, lambda: [keras.layers.Lambda(lambda x: x[:, 1:])]),
    "clip": (np.inf, lambda: [keras.layers.Lambda(lambda x: tf.clip_by_value(x, -3, 3))]),
    "bins": (np.inf, bins),
    "where": (np.nan, lambda: [keras.layers.Lambda(lambda x: tf.where(x > -9, x, 0.0))]),
}


@pytest.mark.parametrize("kind", HARMLESS)
@pytest.mark.sampled(2)
def test_nan_that_does_not_matter_is_no_fault(kind):
    value, layers = HARMLESS[kind]
    x, y = with_values(X, (LATE, 0), value), with_values(X[:, 1], [3, 171], np.nan)

    def make():
        keras.utils.set_random_seed(0)
        return regressor(*layers(), loss=masked)

    assert as_keras(make, x, y, validation_data=(x, y)) == []
    assert len(list(predict_robust(make(), x))) == 320


@pytest.mark.parametrize("scales_loss", [False, True])
def test_a_nan_that_an_activation_hides_is_a_fault_even_after_a_harmless_one(scales_loss):
    x = with_values(X, ([3, 171], [0, 1]), np.nan)
    hidden = keras.layers.Dense(3, lambda x: tf.where(x > 0, x, 0.0))
    adam = keras.optimizers.Adam()
    optimizer = keras.optimizers.LossScaleOptimizer(adam) if scales_loss else adam
    model = regressor(*HARMLESS["unread"][1](), hidden, optimizer=optimizer)
    assert errors(fit_robust(model, x, X[:, 0], **IN_ORDER)) == [("non_finite", 171)]
    assert errors(evaluate_robust(model, x, X[:, 0], verbose=0)) == [("non_finite", 171)]


def test_a_nan_loss_with_finite_gradients_is_trained_on_and_hides_no_later_fault():
    def make():
        return regressor(loss="poisson")

    counts = np.ones(320, "float32")
    assert [fault.code for fault in as_keras(make, X, counts)] == ["non_finite"]
    history = fit_robust(make(), X, with_values(counts, 171, np.nan), **IN_ORDER)
    assert errors(history) == [("non_finite", 171)]


def test_validation_keeps_what_the_model_gets_wrong_and_drops_what_is_invalid():
    model = regressor(*HARMLESS["unread"][1](), loss="poisson", metrics=["mae"])
    x, y = with_values(X[:32], (..., 0), np.nan), with_values(np.ones(32), 5, np.nan)
    result = evaluate_robust(model, x, y, verbose=0)
    expected = model.evaluate(np.delete(x, 5, 0), np.ones(31), return_dict=True, verbose=0)
    assert np.isnan(expected["loss"]) and result.metrics == pytest.approx(expected, nan_ok=True)
    assert (errors(result), result.samples, result.dropped) == ([("non_finite", 5)], 31, 1)


def test_a_penalty_that_overflows_blames_no_validation_sample():
    model = regressor(keras.layers.Dense(2, activity_regularizer=lambda x: tf.exp(tf.norm(x))))
    result = evaluate_robust(model, with_values(X[:8], 5, 500), X[:8, 0], verbose=0)
    assert (errors(result), result.samples, result.metrics["loss"]) == ([], 8, np.inf)


def test_a_sound_sample_is_predicted_even_if_the_answer_is_nan():
    model, log = regressor(keras.layers.Lambda(tf.sqrt)), FaultLog()
    x = with_values(np.ones((8, 4)), ([2, 5], 0), [-1, np.nan])
    outputs = {each.key: each.outputs for each in predict_robust(model, x, fault_log=log)}
    assert list(outputs) == [0, 1, 2, 3, 4, 6, 7] and np.isnan(outputs[2])
    assert [(fault.severity, fault.item) for fault in log] == [("error", 5), ("warning", None)]


def test_the_streams_of_a_stateful_model_keep_their_places():
    def after(x, run):
        keras.utils.set_random_seed(0)
        rnn = keras.layers.LSTM(3, stateful=True)
        model = keras.Sequential([keras.Input(batch_shape=(8, 4, 1)), rnn, keras.layers.Dense(1)])
        model.compile(keras.optimizers.SGD(0.0), "mse")
        result = run(model, x[:, :, None], X[: len(x), 0])
        return np.concatenate(rnn.states, axis=1), result

    def fit(model, x, y):
        reset = keras.callbacks.LambdaCallback(lambda *_: model.layers[0].reset_state())
        return fit_robust(model, x, y, epochs=2, callbacks=[reset], **IN_ORDER)

    def evaluate(model, x, y):
        def keys(samples):
            return {"keys": sum(each.key for each in samples)}

        return evaluate_robust(model, x, y, batch_size=8, compute_metrics=keys, verbose=0)

    def plain(model, x, y):
        model.evaluate(x, y, batch_size=8, verbose=0)

    expected = after(X[:24], plain)[0]
    expected[2] = after(X[:16], plain)[0][2]
    for run in (fit, evaluate):
        states, result = after(with_values(X[:24], 18, np.nan), run)
        np.testing.assert_allclose(states, expected, atol=1e-6)
        assert errors(result) == [("non_finite", 18)]
    assert result.metrics["keys"] == sum(range(24)) - 18
