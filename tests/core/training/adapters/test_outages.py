"""Each kind of input waits for storage that has gone away, and goes on at the same sample."""

import contextlib

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

from tests.core.guards.files import adapter_of, decode, numbers, write_pairs
from tests.core.guards.test_batch_loader import Numbers
from tests.core.guards.test_records import shard
from tests.core.training.adapters.test_python import Pairs
from tests.outages import back_once_missed
from tfrobust import FaultPolicy, TooManyFaults, guarded_map
from tfrobust.core.guards import LoadedSample, guarded_batches

slices = tf.data.Dataset.from_tensor_slices


class Files(Numbers):
    spec = (tf.TensorSpec((4, 4), tf.uint8),)

    def __init__(self, files):
        super().__init__(len(files))
        self.files = files

    def sample(self, draw):
        return LoadedSample([np.asarray(Image.open(self.files[draw[0]]))])


def records(paths):
    files = [shard(f"{path}.rec", [number]) for number, path in enumerate(paths)]
    return (
        tf.data.TFRecordDataset(files).map(lambda record: (tf.strings.to_number(record),)).batch(4)
    )


INPUTS = {
    "map": lambda paths: slices(paths).map(lambda path: (decode(path),)).batch(4),
    "python": lambda paths: guarded_map(slices(paths), lambda p: (np.array(Image.open(p)),)).batch(
        4
    ),
    "records": records,
    "loader": lambda paths: guarded_batches(Files(paths), 4),
    "PyDataset": lambda paths: Pairs(paths[::-1], paths[::-1]),
}


@contextlib.contextmanager
def gone_after_a_pass(tmp_path, kind, policy=None):
    (tmp_path / "data").mkdir()
    adapter = adapter_of(INPUTS[kind](write_pairs(tmp_path / "data")[0]), policy)
    with adapter.opened(seed=None, share=None):
        assert numbers(adapter.read(0), 0) == list(range(12))
        (tmp_path / "data").rename(tmp_path / "away")
        yield adapter


@pytest.mark.parametrize("kind", INPUTS)
def test_no_sample_is_lost_and_no_file_is_blamed(tmp_path, monkeypatch, kind):
    with gone_after_a_pass(tmp_path, kind) as adapter:
        back_once_missed(monkeypatch, tmp_path / "away", tmp_path / "data")
        assert numbers(adapter.read(1), 0) == list(range(12))
    faults = adapter.account.accountant.faults
    assert [(fault.code, fault.severity) for fault in faults] == [("outage", "warning")]


@pytest.mark.parametrize("kind", INPUTS)
def test_past_the_limit_the_run_stops_for_the_storage(tmp_path, kind):
    with (
        gone_after_a_pass(tmp_path, kind, FaultPolicy(outage_seconds=0.05)) as adapter,
        pytest.raises(TooManyFaults, match="storage that holds the data") as stop,
    ):
        list(adapter.read(1))
    assert [(fault.code, fault.path) for fault in stop.value.faults] == [("outage", None)]
