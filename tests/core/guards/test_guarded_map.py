import json
import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

from tests.core.guards.files import decode, empty, numbers, read, unknown_step, write_pairs
from tests.core.training import builders
from tfrobust import Fault, FaultLog, UsageError, fit_robust, guarded_map
from tfrobust.faults import FaultError

Dataset = tf.data.Dataset

LOADERS = {
    "graph": decode,
    "str": lambda path: np.asarray(Image.open(path.removesuffix(" "))),
    "bytes": lambda path: np.asarray(Image.open(path.decode())),
    "tensor": lambda path: np.asarray(Image.open(path.numpy())),
}


@pytest.mark.parametrize("kind", LOADERS)
def test_it_drops_and_records_what_fails(tmp_path, kind):
    images, _ = write_pairs(tmp_path, 6)
    empty(images[0], images[4])
    log = tmp_path / "faults.jsonl"
    dataset = guarded_map(
        Dataset.from_tensor_slices(images), LOADERS[kind], fault_log=log, num_parallel_calls=2
    )
    for _ in range(2):
        assert [int(np.max(image)) for image in dataset] == [1, 2, 3, 5]
    stored = [json.loads(line) for line in log.read_text().splitlines()]
    assert [(each["path"], each["code"]) for each in stored] == [
        (images[0], "input_error"),
        (images[4], "input_error"),
    ]


@pytest.mark.costly
def test_it_works_with_fit_and_reports_to_fit_robust():
    images, labels = builders.arrays()

    def load(number):
        if number % 8 == 0:
            raise OSError("planted")
        return images[number], int(labels[number])

    signature = tf.TensorSpec((4, 4, 2)), tf.TensorSpec((), tf.int32)
    log = FaultLog()
    dataset = guarded_map(Dataset.range(24), load, fault_log=log, output_signature=signature).batch(
        3, drop_remainder=True
    )
    plain, robust = builders.make_model(), builders.make_model()
    plain.fit(dataset, steps_per_epoch=7, shuffle=False, verbose=0)
    assert [fault.message for fault in log] == [
        f"element {n} ({n}): OSError: planted" for n in (0, 8, 16)
    ]
    history = fit_robust(robust, dataset, verbose=0)
    assert (len(history.faults), len(log), history.counts[0].dropped_samples) == (3, 3, 3)
    builders.assert_same_state(robust, plain)


def test_a_reader_gives_its_own_faults():
    def load(number):
        fault = Fault(code="truncated", stage="decode", path=f"{number}.png", message="cut")
        if number == 1:
            raise FaultError(fault)
        return number

    dataset = guarded_map(Dataset.range(4), load, output_signature=tf.TensorSpec((), tf.int64))
    for pipeline in (dataset.batch(2), unknown_step(dataset.batch(2))):
        batches, faults, source = read(pipeline)
        assert (numbers(batches), source.account.dropped) == ([0, 2, 3], 1)
        assert [fault.code for fault in faults] == ["truncated"]


def test_a_result_that_does_not_fit_is_a_fault_and_is_never_cast_away():
    results = [np.array([1]), np.array([300]), np.array([1, 2]), None, np.array([2.0])]
    log = FaultLog()
    signature = tf.TensorSpec([1], tf.uint8)
    dataset = guarded_map(
        Dataset.range(5), results.__getitem__, fault_log=log, output_signature=signature
    )
    assert [int(each[0]) for each in dataset] == [1, 2]
    assert len(log) == 3


def test_a_function_that_never_works_is_not_hidden():
    with pytest.raises(NameError):
        guarded_map(Dataset.range(3), lambda number: undefined(number))  # noqa: F821
    with pytest.raises(UsageError, match="AttributeError"):
        guarded_map(Dataset.range(3), lambda number: number.mistyped())
    endless = guarded_map(Dataset.range(3).repeat(), lambda number: tf.gather([1], number + 1))
    with pytest.raises(tf.errors.OpError, match="in a row have failed"):
        next(iter(endless))


def test_an_error_from_an_earlier_step_is_survived_and_not_swallowed():
    broken, log = Dataset.range(3).map(lambda number: tf.gather([1, 2], number)), FaultLog()
    guarded = guarded_map(broken, lambda number: tf.gather([0, 1, 2], number), fault_log=log)
    assert list(guarded.as_numpy_iterator()) == [1, 2]
    assert [(fault.code, fault.item) for fault in log] == [("input_error", 2)]


@pytest.mark.slow
def test_a_script_that_fails_while_samples_are_read_ahead_exits():
    script = """
import time, tensorflow as tf
from tfrobust import guarded_map
slow = lambda number: time.sleep(0.2) or number
numbers = guarded_map(tf.data.Dataset.range(99), slow, output_signature=tf.TensorSpec([], tf.int64))
def main():
    iterator = iter(numbers.prefetch(4))
    raise KeyError(next(iterator))
main()
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, timeout=200)
    assert done.returncode == 1 and b"KeyError" in done.stderr


def test_odd_first_results_do_not_decide_what_a_python_function_returns():
    def load(number):
        if number == 3:
            raise OSError("planted")
        return [None, np.zeros((2, 2, 4))][number] if number < 2 else np.full((2, 2, 3), number)

    log = FaultLog()
    assert [int(np.max(x)) for x in guarded_map(Dataset.range(7), load, fault_log=log)] == [
        2,
        4,
        5,
        6,
    ]
    assert len(log) == 3
