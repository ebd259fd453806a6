"""What the loop does on a GPU or a TPU, as far as a CPU can show it."""

from unittest import mock

import keras
import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.tpu import tpu_system_metadata

from tests.core.training.builders import assert_same_history, assert_same_state, dense, errors, rows
from tfrobust import UsageError, evaluate_robust, fit_robust, predict_robust
from tfrobust.core.guards import tf_private
from tfrobust.core.training import create_strategy
from tfrobust.core.training.distribute import replicas
from tfrobust.core.training.step.guarded import GuardedStep

IN_ORDER = {"batch_size": 4, "shuffle": False, "verbose": 0}


def poisoned():
    x, y = rows(160)
    x[[70, 74, 120], 1], y[100] = np.nan, 9
    x[140] *= 1e6
    return x, y


class Ramp(keras.callbacks.Callback):
    """Sets the rate before each step, and lists the hooks as they come."""

    tolerates_lag = True

    def __init__(self):
        super().__init__()
        self.calls = []

    def on_train_batch_begin(self, batch, logs=None):
        self.model.optimizer.learning_rate = 0.001 * (1 + batch)
        self.calls.append("begin")

    def on_train_batch_end(self, batch, logs=None):
        self.calls.append(batch)


@pytest.mark.parametrize(
    "options",
    [{"jit_compile": True}, {"jit_compile": True, "steps_per_execution": 3}, {"mirrored": True}],
    ids=str,
)
@pytest.mark.costly
def test_flags_that_are_read_late_give_the_same_run(options, monkeypatch):
    options, runs = dict(options), []
    strategy = create_strategy("mirrored" if options.pop("mirrored", False) else "one")
    for is_late in (False, True):
        monkeypatch.setattr(replicas, "works_apart_from_host", lambda _, late=is_late: late)
        with strategy.scope():
            model, ramp = dense(**options), Ramp()
        history = fit_robust(model, *poisoned(), callbacks=[ramp], **IN_ORDER)
        runs.append((model, history, ramp.calls))
    (expected, expected_history, in_step), (model, history, late) = runs
    assert [item for _, item in errors(history)] == [70, 74, 100, 120, 140]
    assert history.counts == expected_history.counts and errors(history) == errors(expected_history)
    assert_same_state(model, expected, tolerance=1e-5)
    assert_same_history(history, expected_history, tolerance=1e-5)
    assert late != in_step and sorted(map(str, late)) == sorted(map(str, in_step))


@pytest.mark.costly
def test_the_steps_of_an_execution_share_one_call_and_each_fault_keeps_its_step(monkeypatch):
    expected, model = dense(), dense(steps_per_execution=8)
    x, y = rows(192)
    x[150] = np.nan
    fit_robust(expected, x, y, **IN_ORDER)
    launch, sizes = GuardedStep.launch, []

    def spy(self, program, group, *arguments, **keywords):
        sizes.append(len(group))
        return launch(self, program, group, *arguments, **keywords)

    monkeypatch.setattr(GuardedStep, "launch", spy)
    history = fit_robust(model, x, y, **IN_ORDER)
    assert sizes.count(8) == 4 and sizes[-1] == 8
    assert [(fault.item, fault.step) for fault in history.faults] == [(150, 37)]
    assert_same_state(model, expected)


def test_a_compiled_step_is_one_call_that_keeps_no_copy_of_the_weights(monkeypatch):
    monkeypatch.setattr(tf_private, "local_variable", lambda _: pytest.fail("copied a variable"))
    model = dense(jit_compile=True, optimizer=keras.optimizers.SGD(0.1))
    spoiler = keras.callbacks.LambdaCallback(
        on_train_batch_begin=lambda n, logs: model.optimizer.learning_rate.assign(
            np.inf if n == 2 else 0.1
        )
    )
    history = fit_robust(model, *rows(16), callbacks=[spoiler], **IN_ORDER)
    assert [(fault.code, fault.step) for fault in history.faults] == [("non_finite", 2)]
    assert all(np.isfinite(weight).all() for weight in model.get_weights())


def test_an_operation_that_xla_lacks_is_a_usage_error():
    def loss(labels, outputs):
        return tf.reduce_sum(outputs) + tf.strings.to_number(tf.strings.as_string(outputs[0, 0]))

    with pytest.raises(UsageError, match=r"(?s)XLA cannot compile.*jit_compile=False"):
        fit_robust(dense(jit_compile=True, loss=loss), *rows(8), verbose=0)


def test_an_overflow_on_the_second_replica_lowers_the_loss_scale():
    with create_strategy("mirrored").scope():
        layer = keras.layers.Dense(1, kernel_initializer="zeros", dtype="mixed_float16")
        model = keras.Sequential([keras.Input((4,)), layer])
        model.compile(keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(1e-4)), "mse")
    x, y = np.ones((64, 4), "float32"), np.tile(np.float32([0, 0, 50, 50]), 16)
    assert fit_robust(model, x, y, **IN_ORDER).faults == []
    assert model.optimizer.dynamic_scale.numpy() < 2**15 and model.get_weights()[0].min() > 0


@pytest.fixture(scope="module")
def tpu():
    """The real class, over two logical CPUs."""
    cores = [mock.Mock(device_type="TPU") for _ in range(2)]
    for number, core in enumerate(cores):
        core.name = f"/job:localhost/replica:0/task:0/device:TPU:{number}"
    resolver = mock.Mock(environment="")
    metadata = tpu_system_metadata.TPUSystemMetadata(2, 1, 2, None, cores)
    resolver.get_tpu_system_metadata.return_value = metadata
    return tf.distribute.TPUStrategy(resolver)


LOOPS = {
    "fit": lambda model: fit_robust(model, *rows(8), verbose=0),
    "evaluate": lambda model: evaluate_robust(model, *rows(8), verbose=0),
    "predict": lambda model: list(predict_robust(model, rows(8)[0])),
}


def ancestors(operation):
    found, waiting = set(), [operation]
    while waiting:
        if (each := waiting.pop()) not in found:
            found.add(each)
            waiting += [*(tensor.op for tensor in each.inputs), *each.control_inputs]
    return found


@pytest.mark.parametrize("loop", LOOPS)
def test_each_loop_is_traced_for_a_tpu_with_its_test_after_its_update(tpu, loop, monkeypatch):
    class Traced(Exception):
        pass

    def call(function, tensors):
        raise Traced(function.graph)

    monkeypatch.setattr(tf_private, "call_flat", call)
    with tpu.scope():
        model = dense()
    with pytest.raises(Traced) as traced:
        LOOPS[loop](model)
    operations = traced.value.args[0].get_operations()
    assert "TPUReplicateMetadata" in {each.type for each in operations}
    writes = [each for each in operations if each.type.startswith("Assign")]
    vote = [each for each in operations if each.type == "CrossReplicaSum"][-1]
    selections = [each for each in writes if vote in ancestors(each.inputs[1].op)]
    assert all("_tpu_replicate" in each.node_def.attr for each in writes)
    assert len(selections) >= (len(model.variables) if loop == "fit" else 2)
    for write in set(writes) - set(selections):
        (selection,) = (each for each in selections if each.inputs[0] is write.inputs[0])
        _, new, old = selection.inputs[1].op.inputs
        assert write in ancestors(new.op) and old.op in ancestors(write)
