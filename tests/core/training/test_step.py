"""A step is a transaction."""

import json

import keras
import numpy as np
import pytest
import tensorflow as tf

from tests.core.training import builders
from tests.core.training.builders import (
    WHOLE_STEPS,
    assert_same_history,
    assert_same_state,
    dataset_of,
    make_model,
)
from tfrobust import FaultPolicy, TooManyFaults, fit_robust

MODES = {"graph": {}, "xla": {"jit_compile": True}, "eager": {"run_eagerly": True}}


@pytest.fixture(scope="module", params=MODES)
def reference(request):
    options = MODES[request.param]
    model = make_model(**options)
    return options, model, model.fit(dataset_of(builders.batches()), shuffle=False, verbose=0)


@pytest.mark.parametrize("kind", ["nan", "inf", "label"])
@pytest.mark.sampled(4)
def test_bad_first_middle_and_last_batches_leave_no_trace(reference, kind):
    options, expected_model, expected_history = reference
    good = builders.batches()
    bad = builders.spoil(good[0], kind)
    model = make_model(**options)
    data = dataset_of([bad, *good[:3], bad, *good[3:], bad])
    history = fit_robust(model, data, policy=WHOLE_STEPS, verbose=0)

    assert [(fault.stage, fault.step) for fault in history.faults] == [
        ("step", n) for n in (0, 4, 8)
    ]
    raises = kind == "label" and not options.get("jit_compile")
    assert {fault.code for fault in history.faults} == {"step_error" if raises else "non_finite"}
    assert_same_state(model, expected_model)
    assert_same_history(history, expected_history)
    counts = history.counts[0]
    assert (counts.steps, counts.skipped_steps, counts.samples, counts.dropped_samples) == (
        6,
        3,
        24,
        12,
    )


def test_fit_dies_on_data_that_fit_robust_finishes(tmp_path, capsys):
    data = builders.batches()
    data[2] = builders.spoil(data[2], "label")
    with pytest.raises(tf.errors.InvalidArgumentError):
        make_model().fit(dataset_of(data), shuffle=False, verbose=0)
    capsys.readouterr()

    history = fit_robust(
        make_model(),
        dataset_of(data),
        policy=WHOLE_STEPS,
        fault_log=tmp_path / "log.jsonl",
        verbose=0,
    )

    (stored,) = map(json.loads, (tmp_path / "log.jsonl").read_text().splitlines())
    assert stored == history.faults[0].to_dict()
    assert (stored["code"], stored["epoch"], stored["step"]) == ("step_error", 0, 2)
    fault_line, epoch_line, summary = capsys.readouterr().err.splitlines()
    assert "epoch 1, step 3" in fault_line and "a label is 99" in fault_line
    assert "4 of 24 training samples, 1 of 6 steps" in epoch_line
    assert "Trained 5 steps in 1 epoch. Skipped: 1 step_error." in summary


class Raising(keras.Sequential):
    """Raises from inside the graph after the weights have changed, on batches that start with 7."""

    error = MemoryError

    def train_step(self, data):
        logs = super().train_step(data)

        def check(marker):
            if marker == 7:
                raise self.error("planted")
            return marker

        with tf.control_dependencies([tf.identity(weight) for weight in self.weights]):
            tf.numpy_function(check, [data[0][0, 0, 0, 0]], tf.float32)
        return logs


def raising_run(error):
    good = builders.batches()
    marked = (np.full_like(good[0][0], 7), good[0][1])
    keras.utils.set_random_seed(1)
    model = builders.compiled(Raising(builders.layers()))
    model.error = error
    return model, dataset_of([*good[:2], marked, *good[2:]])


def test_running_out_of_memory_is_rolled_back():
    model, dataset = raising_run(MemoryError)
    history = fit_robust(model, dataset, verbose=0)
    expected = make_model()
    expected.fit(dataset_of(builders.batches()), shuffle=False, verbose=0)
    assert [fault.code for fault in history.faults] == ["out_of_memory"]
    assert_same_state(model, expected)


@pytest.mark.parametrize("error", [KeyError, TypeError])
@pytest.mark.sampled(2)
def test_a_python_bug_inside_the_step_is_raised(error):
    model, dataset = raising_run(error)
    with pytest.raises(tf.errors.OpError, match=f"{error.__name__}: .?planted"):
        fit_robust(model, dataset, verbose=0)
    assert int(model.optimizer.iterations) == 2


def test_bugs_in_the_model_and_in_callbacks_are_raised_at_once():
    wrong_loss = make_model(loss="categorical_crossentropy")
    with pytest.raises(ValueError, match="must have the same rank"):
        fit_robust(wrong_loss, dataset_of(builders.batches()), verbose=0)

    def fail(batch, logs):
        raise tf.errors.InvalidArgumentError(None, None, "from a callback")

    callback = keras.callbacks.LambdaCallback(on_train_batch_end=fail)
    with pytest.raises(tf.errors.InvalidArgumentError, match="from a callback"):
        fit_robust(make_model(), dataset_of(builders.batches()), callbacks=[callback], verbose=0)


def test_a_rollback_keeps_what_a_callback_changed_and_callbacks_see_no_nan():
    data = builders.batches()
    data[0], data[3] = builders.spoil(data[0], "nan"), builders.spoil(data[3], "nan")
    model, losses = make_model(), []
    callback = keras.callbacks.LambdaCallback(
        on_train_batch_begin=lambda step, logs: (
            step == 3 and model.optimizer.learning_rate.assign(0.5)
        ),
        on_train_batch_end=lambda step, logs: losses.append((step, logs["loss"])),
    )
    history = fit_robust(
        model, dataset_of(data), policy=WHOLE_STEPS, callbacks=[callback], verbose=0
    )
    assert len(history.faults) == 2
    assert float(model.optimizer.learning_rate) == 0.5
    assert [step for step, _ in losses] == [1, 2, 3, 4, 5]
    assert np.isfinite([loss for _, loss in losses]).all()


@pytest.mark.parametrize("mode", ["graph", "xla"])
def test_a_variable_that_keras_does_not_track_is_rolled_back(mode):
    seen = tf.Variable(0)

    class Counting(keras.Sequential):
        def train_step(self, data):
            seen.assign_add(1)
            return super().train_step(data)

    data = builders.batches()
    data[1] = builders.spoil(data[1], "nan")
    history = fit_robust(
        builders.compiled(Counting(builders.layers()), **MODES[mode]), dataset_of(data), verbose=0
    )
    assert (len(history.faults), int(seen)) == (1, 6)


def test_a_float16_overflow_is_no_fault_and_keeps_the_reduced_scale():
    keras.mixed_precision.set_global_policy("mixed_float16")
    try:
        inner = keras.optimizers.SGD(0.01)
        model = make_model(optimizer=keras.optimizers.LossScaleOptimizer(inner, 2.0**30))
        history = fit_robust(model, dataset_of(builders.batches()), verbose=0)
    finally:
        keras.mixed_precision.set_global_policy("float32")
    assert history.faults == []
    assert float(model.optimizer.dynamic_scale) == 2.0**24


def test_a_model_that_expects_nan_inputs_trains_on_them():
    fill = keras.layers.Lambda(lambda x: tf.where(tf.math.is_nan(x), 0.0, x))
    model = builders.compiled(keras.Sequential([fill, *builders.layers()]))
    data = [builders.spoil(batch, "nan") for batch in builders.batches()]
    assert fit_robust(model, dataset_of(data), verbose=0).counts[0].steps == 6


@pytest.mark.costly
def test_a_run_that_is_mostly_faults_stops_with_the_cause_and_remedy():
    good = builders.batches()
    data = [good[0], builders.spoil(good[1], "nan")] * 20
    with pytest.raises(
        TooManyFaults, match=r"(?s)10 of 20 steps.*25%.*non_finite.*lower the"
    ) as stop:
        fit_robust(make_model(), dataset_of(data), policy=WHOLE_STEPS, verbose=0)
    assert len(stop.value.faults) == 10
    with pytest.raises(TooManyFaults, match="1 of 2 steps"):
        fit_robust(make_model(), dataset_of(data), policy=FaultPolicy(0, isolate=False), verbose=0)
    with pytest.raises(TooManyFaults, match="epoch 1 had no good step"):
        fit_robust(make_model(), dataset_of(data[1:2]), policy=WHOLE_STEPS, verbose=0)
