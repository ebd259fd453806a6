"""Outside `fit_robust`, a `guarded_map` never puts a zip out of step."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from tests.core.guards.files import numbers, read, unknown_step
from tfrobust import UsageError, guarded_map

Dataset = tf.data.Dataset
REFUSAL = r"(?s)one side of a zip.*Zip the file names first"


def guarded(bad=None, before=lambda texts: texts):
    texts = Dataset.from_tensor_slices(["x" if n == bad else str(n) for n in range(40)])
    return guarded_map(before(texts), tf.strings.to_number)


def labels():
    return Dataset.range(40, output_type=tf.float32)


SIDES = {
    "two guards": lambda bad: (guarded(bad), guarded()),
    "labels": lambda bad: (labels(), guarded(bad)),
    "steps between": lambda bad: [
        side.map(tf.abs).batch(4).prefetch(2) for side in (guarded(bad), guarded())
    ],
    "batches": lambda bad: (guarded(bad, lambda texts: texts.batch(4)), labels().batch(4)),
    "seeded shuffles": lambda bad: [side.shuffle(4, 1) for side in (guarded(bad), labels())],
    "a second guard": lambda bad: (guarded_map(guarded(bad), tf.abs), labels()),
}


@pytest.mark.parametrize("name", SIDES)
def test_a_loss_on_one_side_is_refused_and_sound_data_is_not(name):
    pairs = list(Dataset.zip(tuple(SIDES[name](None))))
    assert sum(np.size(one) for one, _ in pairs) == 40
    with pytest.raises(tf.errors.OpError, match=REFUSAL):
        for pair in Dataset.zip(tuple(SIDES[name](21))):
            pairs.append(pair)
    assert all(np.array_equal(*pair) for pair in pairs)


def test_no_reader_gets_a_wrong_pair():
    zipped = Dataset.zip((guarded(21), labels()))
    assert all(one == other for one, other in zipped.ignore_errors())
    with pytest.raises(tf.errors.OpError, match=REFUSAL):
        tf.function(lambda: zipped.reduce(0.0, lambda total, pair: total + pair[0]))()
    model = keras.Sequential([keras.Input(()), keras.layers.Reshape([1]), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    with pytest.raises(tf.errors.OpError, match=REFUSAL):
        model.fit(zipped.batch(4), verbose=0, shuffle=False)


def test_a_loss_that_shifts_no_pair_is_dropped():
    side = guarded(21)
    unread = Dataset.zip((side, labels()))
    assert sum(1 for _ in side) == sum(1 for _ in side.enumerate()) == 39
    assert sum(1 for _ in guarded_map(side, tf.abs)) == 39
    assert [one == other for one, other in Dataset.zip((side, side.map(tf.abs)))] == [True] * 39
    tf.random.set_seed(None)
    assert sum(1 for _ in Dataset.zip((side.shuffle(9), labels().shuffle(9)))) == 39
    batches = read(unread.batch(4))[0]
    assert numbers(batches, 0) == numbers(batches, 1) == [n for n in range(40) if n != 21]


def test_a_zip_that_cannot_be_rebuilt_is_refused_only_when_a_sample_fails():
    def zipped(bad):
        return Dataset.zip((unknown_step(guarded(bad)), labels())).batch(4)

    assert numbers(read(zipped(None))[0], 0) == list(range(40))
    with pytest.raises(UsageError, match=REFUSAL):
        read(zipped(21))


def test_learning_what_a_python_function_returns_leaves_a_seeded_order_in_step():
    texts, plain = (labels().shuffle(40, seed=1) for _ in range(2))
    side = guarded_map(texts.map(tf.strings.as_string), lambda text: float(text.strip()))
    assert [one == other for one, other in Dataset.zip((side, plain))] == [True] * 40
