"""A row that fails a step costs that row alone."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

from tests.core.training.builders import assert_same_state, dense, errors, rows
from tfrobust import FaultLog, TooManyFaults, fit_robust
from tfrobust.core.training.batches import Batch
from tfrobust.core.training.step.failure import StepFailed
from tfrobust.core.training.step.isolation import BadRowSearch

Dataset = tf.data.Dataset


class Counting(keras.Sequential):
    """Lists the size of each batch that its step is run on, rolled back or not."""

    def train_step(self, data):
        sizes = vars(self).setdefault("sizes", [])
        tf.numpy_function(lambda x: sizes.append(len(x)) or True, [data[0]], tf.bool)
        return super().train_step(data)


def poisoned(count=48):
    x, y = rows(count)
    x[5, 1], y[21], x[22, 0] = np.nan, 9, np.inf
    return x, y


FOUND = [("non_finite", 5), ("step_error", 21), ("non_finite", 22)]


@pytest.mark.parametrize("options", [{}, {"run_eagerly": True}], ids=["graph", "eager"])
def test_the_result_is_that_of_keras_on_the_same_batches_without_the_rows(options):
    (x, y), weights = poisoned(32), np.linspace(0.5, 2, 32, dtype="float32")
    kept = [np.setdiff1d(range(start, start + 16), [5, 21, 22]) for start in (0, 16)] * 2
    expected, model = dense(**options), dense(**options)
    expected.fit(((x[n], y[n], weights[n]) for n in kept), epochs=2, steps_per_epoch=2, verbose=0)
    history = fit_robust(
        model, x, y, sample_weight=weights, batch_size=16, epochs=2, shuffle=False, verbose=0
    )
    assert errors(history) == FOUND and {fault.stage for fault in history.faults} == {"step"}
    assert [(c.steps, c.skipped_steps, c.dropped_samples) for c in history.counts] == [
        (2, 0, 3)
    ] * 2
    assert_same_state(model, expected, tolerance=1e-5)


class Indexed(keras.utils.PyDataset):
    def __len__(self):
        return 6

    def __getitem__(self, index):
        return tuple(each[8 * index : 8 * index + 8] for each in poisoned())


def reshuffling():
    x, y = poisoned()
    for epoch in range(3):
        order = np.random.default_rng(epoch).permutation(48) if epoch else np.arange(48)
        yield from ((x[n], y[n]) for n in order.reshape(6, 8))


INPUTS = {
    "arrays": lambda: {"x": poisoned()[0], "y": poisoned()[1], "batch_size": 8},
    "shuffled": lambda: {"x": Dataset.from_tensor_slices(poisoned()).shuffle(48).batch(8, True)},
    "generator": lambda: {"x": reshuffling(), "steps_per_epoch": 6},
    "PyDataset": lambda: {"x": Indexed(), "shuffle": False},
}


@pytest.mark.parametrize("kind", INPUTS)
@pytest.mark.sampled(2)
def test_each_row_is_named_once_and_later_left_out_before_the_step(kind):
    model, runs = dense(Counting), []
    counter = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: runs.append(len(model.sizes)))
    history = fit_robust(model, epochs=3, callbacks=[counter], verbose=0, **INPUTS[kind]())
    assert sorted(errors(history)) == sorted(FOUND)
    assert [counts.samples for counts in history.counts] == [45] * 3
    assert np.diff(runs).tolist() == [6, 6]


@pytest.mark.costly
def test_a_resumed_run_knows_its_bad_rows_and_takes_back_a_repaired_one(tmp_path):
    x, y = poisoned()
    options = {"batch_size": 8, "checkpoint_dir": tmp_path, "verbose": 0}
    fit_robust(dense(Counting), x, y, **options)
    y[21], model = 1, dense(Counting)
    history = fit_robust(model, x, y, epochs=2, **options)
    assert (len(model.sizes), history.counts[1].samples, len(history.faults)) == (6, 46, 3)


@pytest.mark.costly
def test_under_xla_no_new_shape_is_compiled_and_what_the_rows_held_has_no_effect():
    shapes, models = [], []

    class Traced(keras.Sequential):
        def train_step(self, data):
            shapes.append(data[0].shape[0])
            return super().train_step(data)

    for spoil in (lambda x, y, n: x[n].fill(np.nan), lambda x, y, n: y.put(n, 7)):
        x, y = rows(48)
        for row in (3, 17, 18, 40, 41, 42):
            spoil(x, y, row)
        models.append(dense(Traced, jit_compile=True))
        history = fit_robust(models[-1], x, y, batch_size=16, epochs=2, shuffle=False, verbose=0)
        assert [item for _, item in errors(history)] == [3, 17, 18, 40, 41, 42]
    assert set(shapes) == {16}
    assert_same_state(*models, tolerance=0)


@pytest.mark.parametrize("jit_compile", [False, True])
def test_an_index_outside_an_embedding_is_found(jit_compile):
    tokens = np.random.default_rng(0).integers(10, size=(16, 3))
    tokens[6, 1] = 10
    layers = [keras.layers.Embedding(10, 2), keras.layers.Flatten(), keras.layers.Dense(1)]
    model = keras.Sequential(layers)
    model.compile("adam", "mse", jit_compile=jit_compile)
    history = fit_robust(model, tokens, np.ones(16), batch_size=8, verbose=0)
    assert errors(history) == [("step_error", 6)]
    assert "call" not in vars(layers[0]) or not hasattr(layers[0].call, "func")


def test_nested_and_ragged_rows_under_a_step_of_the_users_own():
    class Own(keras.Model):
        def __init__(self):
            super().__init__()
            self.slope = self.add_weight(shape=(), initializer="ones")

        def train_step(self, data):
            with tf.GradientTape() as tape:
                sums = tf.reduce_sum(data["values"], axis=1)
                loss = tf.reduce_mean((self.slope * sums - data["goal"]["sum"]) ** 2)
            self.optimizer.apply(tape.gradient(loss, [self.slope]), [self.slope])
            return {"loss": loss}

    values = tf.ragged.constant([[np.nan if n == 7 else 0.5] * (1 + n % 3) for n in range(12)])
    data = Dataset.from_tensor_slices({"values": values, "goal": {"sum": tf.ones(12)}})
    model = Own()
    model.compile("sgd")
    history = fit_robust(model, data.ragged_batch(4), epochs=2, verbose=0)
    assert (errors(history), history.counts[1].samples) == ([("non_finite", 7)], 11)


def test_a_model_that_needs_full_batches_is_given_them():
    layers = [keras.layers.Lambda(lambda x: tf.reshape(x, (8, 4))), keras.layers.Dense(1)]
    model = keras.Sequential(layers)
    model.compile("sgd", "mse")
    x, y = poisoned(16 + 8)
    history = fit_robust(model, x, y, batch_size=8, epochs=2, shuffle=False, verbose=0)
    assert errors(history) == [("non_finite", 5), ("non_finite", 22)]
    assert [counts.samples for counts in history.counts] == [22, 22]


def test_without_evidence_the_fault_stays_the_steps():
    def loss(labels, outputs):
        together = tf.reduce_any(labels == 2) & tf.reduce_any(labels == 3)
        return tf.reduce_sum(outputs) * tf.where(together, np.nan, 1.0)

    x, y = rows(24)
    y[[9, 12]], x[16:] = (2, 3), np.nan
    history = fit_robust(dense(loss=loss, metrics=[]), x, y, batch_size=8, shuffle=False, verbose=0)
    assert [(fault.item, fault.step) for fault in history.faults] == [(None, 1), (None, 2)]
    assert (history.counts[0].skipped_steps, history.counts[0].dropped_samples) == (2, 16)


def test_a_sample_that_was_bad_once_is_used_again():
    x, y = rows(16)
    epoch = tf.Variable(0, dtype=tf.int64)

    def augment(number):
        is_unlucky = (number == 3) & (epoch == 0)
        return tf.gather(x, number) / tf.where(is_unlucky, 0.0, 1.0), tf.gather(y, number)

    clock = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: epoch.assign_add(1))
    data = Dataset.range(16).map(augment).batch(8)
    history = fit_robust(dense(), data, epochs=2, callbacks=[clock], verbose=0)
    assert errors(history) == [("non_finite", 3)]
    assert [counts.samples for counts in history.counts] == [15, 16]


@pytest.mark.parametrize("batch_size", [1, 8])
def test_isolated_rows_count_toward_the_limit_on_samples(batch_size):
    x, y = rows(96)
    x[1::3] = np.nan
    options = {"batch_size": batch_size, "shuffle": False, "verbose": 0}
    with pytest.raises(TooManyFaults, match="25 of 96 samples"):
        fit_robust(dense(), x, y, fault_log=FaultLog(echo=False), **options)


def search(size, bad, needs_variety=False):
    trials = []

    def trial(batch):
        trials.append(batch.size)
        keys = set(batch.keys.tolist())
        fails = keys & bad or (needs_variety and len(keys) == 1)
        return StepFailed("non_finite", "planted") if fails else None

    found = BadRowSearch(Batch(tf.range(size), range(size)), trial, [])
    while set(found.rest) & bad and found.find_more():
        pass
    assert set(trials) == {size}
    return set(found.culprits), len(trials)


@given(st.sets(st.integers(0, 63), min_size=1, max_size=12))
def test_the_search_finds_every_bad_row_in_about_log2_trials_each(bad):
    culprits, trials = search(64, bad)
    assert culprits == bad and trials <= len(bad) * (6 + 3)


def test_the_search_gives_up_on_a_batch_in_which_nothing_passes():
    assert search(512, set(range(512))) == (set(), 9 + 1 + 1 + 15)


@given(st.integers(0, 7))
def test_a_row_is_not_blamed_for_failing_among_copies_of_itself(bad):
    assert search(8, {bad}, needs_variety=True)[0] in ({bad}, set(range(8)))  # All is none.
