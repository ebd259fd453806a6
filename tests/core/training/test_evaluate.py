"""Validation, `evaluate_robust` and `predict_robust`."""

import math

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.core.training import builders
from tests.core.training.builders import built_model, dataset_of
from tfrobust import (
    FaultLog,
    FaultPolicy,
    TooManyFaults,
    UsageError,
    evaluate_robust,
    fit_robust,
    predict_robust,
)

Dataset = tf.data.Dataset


@pytest.mark.parametrize("jit_compile", [False, True])
def test_a_failed_batch_is_tried_one_sample_at_a_time(jit_compile):
    data = builders.batches()
    data[0], data[2], data[5] = (
        builders.spoil(data[n], k) for n, k in ((0, "nan"), (2, "label"), (5, "inf"))
    )
    images, labels = (np.delete(each, [1, 9, 21], 0) for each in builders.arrays())
    model = built_model(jit_compile=jit_compile)

    result = evaluate_robust(model, dataset_of(data), verbose=0)

    assert result.metrics == pytest.approx(
        model.evaluate(images, labels, return_dict=True, verbose=0)
    )
    assert (result.samples, result.dropped) == (21, 3)
    assert [fault.item for fault in result.faults] == [1, 9, 21]
    assert {fault.stage for fault in result.faults} == {"validation"}


def test_validation_counts_what_it_drops_in_each_epoch_and_records_it_once(capsys):
    validation = builders.batches(8)
    validation[1] = builders.spoil(validation[1], "label")
    history = fit_robust(
        built_model(),
        *builders.arrays(),
        epochs=2,
        validation_data=dataset_of(validation),
        verbose=0,
    )
    assert [(c.validation_samples, c.validation_dropped) for c in history.counts] == [(7, 1)] * 2
    assert len(history.faults) == 1 and np.isfinite(history.history["val_loss"]).all()
    assert capsys.readouterr().err.count("1 of 8 validation samples") == 2


def test_an_epoch_with_non_finite_outputs_is_never_the_best(tmp_path):
    floor = tf.Variable(0.0)
    layers = [keras.Input((1,)), keras.layers.Dense(1)]
    root = keras.layers.Lambda(lambda x: x + 0 * tf.sqrt(x - x + floor), output_shape=(1,))
    model = keras.Sequential([*layers, root])
    model.compile("sgd", "mse")
    x = np.ones((4, 1), "float32")
    floor.assign(1)
    epochs = []
    spoiler = keras.callbacks.LambdaCallback(
        on_epoch_begin=lambda epoch, logs: epochs.append(epoch)
    )
    spoiler.on_test_begin = lambda logs: floor.assign(-1 if epochs[-1] in (0, 2) else 1)
    spoiler.on_test_end = lambda logs: floor.assign(1)
    best = keras.callbacks.ModelCheckpoint(
        str(tmp_path / "{epoch}.weights.h5"), save_best_only=True, save_weights_only=True
    )
    history = fit_robust(
        model, x, x, epochs=3, validation_data=(x, x), callbacks=[spoiler, best], verbose=0
    )
    assert [math.isnan(loss) for loss in history.history["val_loss"]] == [True, False, True]
    assert [(fault.code, fault.epoch) for fault in history.faults] == [
        ("non_finite", 0),
        ("non_finite", 2),
    ]
    assert [path.name for path in tmp_path.iterdir()] == ["2.weights.h5"]


def test_a_validation_set_with_no_good_sample_stops_the_run():
    images, labels = builders.arrays(4)
    with pytest.raises(TooManyFaults, match="no sample could be evaluated"):
        fit_robust(built_model(), images, labels, validation_data=(images, labels + 9), verbose=0)


def doubling_model():
    inputs = {"value": keras.Input((1,), name="value")}
    return keras.Model(inputs, {"twice": 2 * inputs["value"]})


def test_each_sample_keeps_its_own_nested_and_ragged_labels():
    def sample(number):
        value = tf.cast(number, tf.float32)
        return {"value": [value]}, {"boxes": tf.fill([number % 3, 4], value), "id": number}

    def collect(samples):
        seen.extend(samples)
        return {"boxes": sum(len(each.labels["boxes"]) for each in seen)}

    seen = []
    dataset = Dataset.range(7).map(sample).ragged_batch(3)
    result = evaluate_robust(doubling_model(), dataset, compute_metrics=collect)
    assert result.metrics == {"boxes": 6.0}
    for number, each in enumerate(seen):
        assert each.key == each.labels["id"] == number
        assert (
            each.labels["boxes"].shape == (number % 3, 4) and (each.labels["boxes"] == number).all()
        )
        assert each.outputs["twice"] == 2 * each.inputs["value"] == 2 * number
    with pytest.raises(UsageError, match="can be read once"):
        evaluate_robust(doubling_model(), dataset, compute_metrics=lambda all: [*all, *all])
    with pytest.raises(UsageError, match="Compile the model"):
        evaluate_robust(doubling_model(), dataset)


def test_samples_stream_and_compiled_metrics_cover_what_compute_metrics_leaves_unread():
    made = []

    def generate():
        for batch in builders.batches():
            made.append(batch)
            yield batch

    def first_only(samples):
        next(samples)
        return {"made": len(made)}

    model = built_model()
    result = evaluate_robust(model, generate(), compute_metrics=first_only, verbose=0)
    expected = model.evaluate(*builders.arrays(), return_dict=True, verbose=0)
    assert result.metrics == pytest.approx({**expected, "made": 2})


@pytest.mark.costly
def test_a_py_dataset_or_generator_that_raises_is_recorded():
    data = builders.batches()

    class Indexed(keras.utils.PyDataset):
        def __len__(self):
            return len(data)

        def __getitem__(self, index):
            if index == 0:
                raise FileNotFoundError(2, "No such file", "first.png")
            return (data[index][0][:, :3], data[index][1]) if index == 1 else data[index]

    history = fit_robust(builders.make_model(), Indexed(), epochs=2, shuffle=False, verbose=0)
    assert [counts.steps for counts in history.counts] == [4, 4]
    assert [(fault.code, fault.path) for fault in history.faults] == [
        ("input_error", "first.png"),
        ("step_error", None),
        ("step_error", None),
    ]

    def generate():
        yield from data[:3]
        raise ValueError("planted")

    with pytest.raises(
        TooManyFaults, match=r"(?s)epoch 2 had no good step.*after 3 batches.*planted"
    ):
        fit_robust(built_model(), generate(), epochs=2, steps_per_epoch=6, verbose=0)


def test_a_split_of_a_reshuffling_source_is_refused():
    def fit(reshuffles, cut):
        source = Dataset.from_tensor_slices(builders.arrays()).shuffle(24, 1, reshuffles)
        training, validation = (part.batch(8) for part in cut(source))
        return fit_robust(built_model(), training, validation_data=validation, verbose=0)

    for cut in (lambda d: (d.skip(8), d.take(8)), lambda d: (d.shard(2, 0), d.shard(2, 1))):
        with pytest.raises(UsageError, match=r"leak.*reshuffle_each_iteration=False"):
            fit(True, cut)
    assert not fit(False, lambda d: (d.skip(8), d.take(8))).faults
    assert not fit(True, lambda d: (d.take(16), d.take(8))).faults


STEPS = {
    "shuffle": lambda dataset: dataset.shuffle(4, seed=1),
    "cache": lambda dataset: dataset.cache(),
    "prefetch": lambda dataset: dataset.prefetch(2),
    "skip": lambda dataset: dataset.skip(1),
    "shard": lambda dataset: dataset.shard(2, 0),
    "map": lambda dataset: dataset.map(lambda value: tf.nest.map_structure(tf.abs, value), 2),
}
KINDS = ("raises", "nan", "shape")


@settings(max_examples=12)
@given(
    before=st.lists(st.sampled_from(list(STEPS)), max_size=2),
    after=st.lists(st.sampled_from(list(STEPS)), max_size=2),
    planted=st.dictionaries(st.integers(0, 39), st.sampled_from(KINDS), max_size=4),
    sizes=st.sets(st.integers(1, 9), min_size=2, max_size=2),
)
@pytest.mark.slow
def test_every_sample_is_used_or_recorded_whatever_the_batch_size(before, after, planted, sizes):
    def pipeline(faults):
        kinds = tf.constant([faults.get(number, "") for number in range(40)])

        def load(number):
            tf.debugging.assert_none_equal(kinds[number], "raises")
            value = tf.where(kinds[number] == "nan", np.nan, tf.cast(number, tf.float32))
            return {"value": tf.fill([tf.where(kinds[number] == "shape", 2, 1)], value)}

        dataset = Dataset.range(40)
        for step in [*(STEPS[name] for name in before), lambda each: each.map(load)]:
            dataset = step(dataset)
        for name in after:
            dataset = STEPS[name](dataset)
        return dataset

    seen = [int(sample["value"][0]) for sample in pipeline({})]
    model = doubling_model()
    for size in sizes:
        log = FaultLog(echo=False)
        dataset = pipeline(planted).batch(size)
        results = list(predict_robust(model, dataset, fault_log=log, policy=FaultPolicy(1)))
        used = [number for number in seen if number not in planted]
        assert [(each.key, each.outputs["twice"].tolist()) for each in results] == [
            (number, [2.0 * number]) for number in used
        ]
        assert len(used) + len(log) == len(seen)


@pytest.mark.costly
def test_a_bad_label_is_named_under_xla():
    x, y = builders.rows(8)
    y[5], log = 7, FaultLog(echo=False)
    evaluate_robust(builders.dense(jit_compile=True), x, y, fault_log=log, verbose=0)
    assert [(fault.item, fault.message) for fault in log] == [
        (5, "a label is 7, and the model's classes are 0 to 1")
    ]
