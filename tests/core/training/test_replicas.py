"""Several replicas in one process. `conftest.py` splits the CPU into logical devices."""

import json

import keras
import numpy as np
import pytest
import tensorflow as tf

from tests.core.training import builders
from tests.core.training.test_resume import assert_identical, crash, train
from tfrobust import FaultPolicy, UsageError, evaluate_robust, fit_robust, predict_robust
from tfrobust.core.training import create_strategy
from tfrobust.core.training.distribute import replicas


@pytest.fixture(scope="module")
def mirrored():
    strategy = create_strategy("mirrored")
    assert strategy.num_replicas_in_sync == 2
    return strategy


def in_scope(strategy, noisy=False, **options):
    with strategy.scope():
        return builders.make_model(noisy, **options)


def faulty(count, size):
    images, labels = builders.arrays(count)
    images[size - 1] = np.nan  # On the second replica.
    labels[2 * size] = 99  # On the first.
    return tf.data.Dataset.from_tensor_slices((images, labels)).batch(size)


@pytest.mark.parametrize(("count", "size"), [(23, 5), (21, 4)], ids=["uneven", "empty replica"])
@pytest.mark.sampled(2)
def test_two_replicas_match_one_device(mirrored, count, size):
    runs = []
    for model in (builders.make_model(noisy=False), in_scope(mirrored)):
        data = faulty(count, size)
        runs.append((model, fit_robust(model, data, epochs=2, validation_data=data, verbose=0)))
    (single, expected), (model, history) = runs
    assert [(f.code, f.step) for f in history.faults] == [(f.code, f.step) for f in expected.faults]
    assert len(history.faults) == 4 and history.counts == expected.counts
    assert history.counts[0].validation_samples == count - 2
    builders.assert_same_history(history, expected, tolerance=1e-5)
    builders.assert_same_state(model, single, tolerance=1e-5)
    for weight in model.weights:
        np.testing.assert_array_equal(*mirrored.experimental_local_results(weight.value))


@pytest.mark.slow
def test_a_replica_that_raises_finds_the_snapshot_whole_every_time(mirrored, monkeypatch):
    monkeypatch.setattr(replicas, "works_apart_from_host", lambda _: True)
    with mirrored.scope():
        model = builders.dense()
    x, y = builders.rows(400)
    y[2::8] = 9
    policy = FaultPolicy(max_fault_fraction=1.0)
    history = fit_robust(model, x, y, batch_size=8, shuffle=False, policy=policy, verbose=0)
    assert [item for _, item in builders.errors(history)] == list(range(2, 400, 8))
    assert "root error" not in history.faults[0].message
    iterations = mirrored.experimental_local_results(model.optimizer.iterations.value)
    assert [int(each) for each in iterations] == [50, 50]


@pytest.mark.costly
def test_evaluation_and_prediction_take_each_sample_once(mirrored):
    single = builders.built_model()
    with mirrored.scope():
        model = builders.built_model()
    images, labels = builders.arrays(7)
    result = evaluate_robust(model, images, labels, batch_size=3, verbose=0)
    assert result.metrics == pytest.approx(
        single.evaluate(images, labels, return_dict=True, verbose=0)
    )
    outputs = [sample.outputs for sample in predict_robust(model, images, batch_size=3)]
    np.testing.assert_allclose(outputs, single(images), atol=1e-5)


@pytest.mark.slow
def test_a_mirrored_run_resumes_exactly(mirrored, tmp_path):
    options = {"make": lambda: in_scope(mirrored, noisy=True)}
    crash(tmp_path / "run", 6, **options)
    assert_identical(train(tmp_path / "run", **options), train(tmp_path / "whole", **options))


@pytest.mark.parametrize("under_xla", [False, True])
@pytest.mark.costly
def test_the_tpu_path_has_static_shapes_and_needs_no_assert(mirrored, under_xla, monkeypatch):
    monkeypatch.setattr(replicas, "needs_static_shapes", lambda strategy: True)
    shapes = []

    class Compiled(keras.Sequential):
        def train_step(self, data):
            shapes.append(data[0].shape[0])
            step = super().train_step
            return tf.function(step, jit_compile=True)(data) if under_xla else step(data)

    strategy = tf.distribute.OneDeviceStrategy("CPU:0") if under_xla else mirrored
    with strategy.scope():
        model = builders.compiled(Compiled(builders.layers()))
    history = fit_robust(model, faulty(19, 4), validation_data=faulty(19, 4), verbose=0)
    assert set(shapes) == ({4, 3} if under_xla else {2})
    steps = [fault.code for fault in history.faults if fault.stage == "step"]
    assert steps == ["non_finite", "non_finite" if under_xla else "step_error"]
    assert (history.counts[0].samples, history.counts[0].validation_samples) == (17, 17)


def test_choosing_a_strategy(monkeypatch):
    monkeypatch.delenv("TF_CONFIG", raising=False)
    assert create_strategy("auto").num_replicas_in_sync == 1
    with pytest.raises(UsageError, match="Set TF_CONFIG"):
        create_strategy("multi-worker")
    monkeypatch.setenv("TF_CONFIG", "{")
    with pytest.raises(UsageError, match="TF_CONFIG cannot be read"):
        create_strategy("auto")


@pytest.mark.parametrize("name", ["auto", "multi-worker"])
@pytest.mark.parametrize(
    ("other", "own", "message"),
    [
        ("evaluator", "evaluator", "the task 'evaluator'"),
        ("ps", "ps", "parameter servers"),
        ("ps", "worker", "parameter servers"),
    ],
)
def test_an_evaluator_or_a_parameter_server_is_refused(monkeypatch, name, other, own, message):
    cluster = {"worker": ["127.0.0.1:1"], other: ["127.0.0.1:2"]}
    monkeypatch.setenv("TF_CONFIG", json.dumps({"cluster": cluster, "task": {"type": own}}))
    with pytest.raises(UsageError, match=message):
        create_strategy(name)
