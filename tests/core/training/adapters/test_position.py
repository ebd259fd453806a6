"""A resume finds its place in the data, and reads as little as it can to get there."""

import json

import numpy as np
import pytest
import tensorflow as tf

from tests.core.guards.files import adapter_of, decode, numbers, write_pairs
from tests.core.guards.test_records import shard
from tfrobust.core.guards.batch_loader import WorkerShard
from tfrobust.core.training.adapters.epoch_iterator import EpochIterator
from tfrobust.core.training.distribute.cluster import Cluster

Dataset = tf.data.Dataset


@pytest.fixture(autouse=True)
def no_global_seed():
    """Under one, each pipeline that a process builds draws another seed for its shuffles."""
    tf.random.set_seed(None)


def run(dataset, epochs, steps=5, position=None):
    """Returns the samples of each epoch, the position after the last but one, and the verdict."""
    batches = EpochIterator(adapter_of(dataset), steps=steps, is_training=True)
    seen, is_exact = [], None
    with batches.opened(Cluster(tf.distribute.get_strategy()), seed=7):
        if position:
            is_exact = batches.replay(position, within_epoch=False)
        for _ in range(epochs):
            position = json.loads(json.dumps(batches.position()))
            batches.begin_epoch()
            seen.append(numbers(iter(batches.next, None)))
            batches.end_epoch()
    return seen, position, is_exact


def counted(reads):
    def load(number):
        reads.assign_add(1)
        return tf.gather(np.arange(30), number)  # It fails on 30.

    return load


def records(folder, load):
    for n in range(3):
        shard(folder / f"{n}.rec", range(10 * n, 10 * n + 10 + n // 2))
    files = tf.data.TFRecordDataset(Dataset.list_files(str(folder / "*.rec"), seed=3))
    numbers = files.shuffle(9, seed=2).repeat().map(lambda r: tf.strings.to_number(r, tf.int64))
    return numbers.map(load).batch(8)


PIPELINES = {
    "repeat first": lambda _, load: (
        Dataset.range(31).shuffle(31, seed=1).repeat().map(load).batch(8)
    ),
    "repeat last": lambda _, load: (
        Dataset.range(31).map(load).shuffle(9).batch(8).repeat().prefetch(1)
    ),
    "cache": lambda _, load: (
        Dataset.range(31).shuffle(9).map(load).cache().shuffle(9).repeat().batch(8)
    ),
    "records": records,
}


@pytest.mark.parametrize("name", PIPELINES)
@pytest.mark.sampled(2)
def test_an_endless_pipeline_goes_straight_to_its_place(tmp_path, name):
    reads = tf.Variable(0, dtype=tf.int64)
    seen, position, _ = run(PIPELINES[name](tmp_path, counted(reads)), epochs=30)
    reads.assign(0)
    again, _, is_exact = run(PIPELINES[name](tmp_path, counted(reads)), 1, position=position)
    assert (again, is_exact) == (seen[-1:], True)
    assert reads.numpy() < 300


def test_its_order_is_the_pipelines_own_and_a_released_position_is_understood(tmp_path):
    def build():
        return Dataset.range(31).shuffle(31, seed=1).repeat().batch(8)

    seen, position, _ = run(build(), epochs=4)
    assert np.ravel(seen).tolist() == np.ravel(list(build().take(20))).tolist()
    del position["place"]
    assert run(build(), 1, position=position)[::2] == (seen[-1:], True)


@pytest.mark.parametrize("worker", range(3))
def test_a_worker_goes_on_with_its_own_share(worker):
    def opened():
        adapter = adapter_of(Dataset.range(10).shuffle(10).repeat().batch(6))
        return adapter, adapter.opened(seed=7, share=WorkerShard(worker, 3))

    adapter, block = opened()
    with block:
        batches = [batch for batch, _ in zip(adapter.read(0), range(9), strict=False)]
        place = adapter.place_after(batches[4])
    adapter, block = opened()
    with block:
        assert adapter.go_to(place)
        assert numbers(b for b, _ in zip(adapter.read(0), range(4), strict=False)) == numbers(
            batches[5:]
        )


@pytest.mark.parametrize("steps", [None, 4])
def test_whole_passes_are_skipped(steps):
    reads = tf.Variable(0, dtype=tf.int64)

    def build():
        return Dataset.range(31).map(counted(reads)).cache().shuffle(9, seed=1).batch(8)

    seen, position, _ = run(build(), 4, steps)
    again, _, is_exact = run(build(), 1, steps, position)
    assert (again, is_exact) == (seen[-1:], True)


def test_state_is_replayed_and_the_reason_is_given(capsys):
    def build():
        tf.random.set_seed(1)
        drawn = Dataset.range(4).repeat().map(lambda _: tf.random.uniform([], 0, 99, tf.int64))
        return drawn.batch(2)

    seen, position, _ = run(build(), epochs=3, steps=60)
    assert run(build(), 1, 60, position)[::2] == (seen[-1:], True)
    assert "of 120. They cannot be skipped, since a function in it draws" in capsys.readouterr().err


@pytest.mark.parametrize("has_state", [False, True])
def test_python_is_replayed_only_if_its_samples_change_from_lap_to_lap(has_state, capsys):
    calls = []

    def load(number):
        calls.append(number)
        return number + np.int64(has_state and len(calls) // 400)

    def build():
        calls.clear()
        loaded = Dataset.range(9).shuffle(9, seed=1).repeat()
        return loaded.map(lambda n: tf.numpy_function(load, [n], tf.int64)).batch(4)

    seen, position, _ = run(build(), epochs=7, steps=20)
    assert run(build(), 1, 20, position)[::2] == (seen[-1:], True)
    assert (len(calls) > 480) == ("it calls Python" in capsys.readouterr().err) == has_state


def test_the_fingerprint_survives_a_move_of_the_folder(tmp_path):
    def fingerprint(folder):
        files = Dataset.list_files(str(tmp_path / folder / "*.png"))
        return adapter_of(files.map(decode).batch(2)).fingerprint()

    (tmp_path / "here").mkdir()
    write_pairs(tmp_path / "here", 3)
    before = fingerprint("here")
    (tmp_path / "here").rename(tmp_path / "there")
    assert fingerprint("there") == before
    (tmp_path / "there" / "00.png").write_bytes(b"other")
    assert fingerprint("there") != before
