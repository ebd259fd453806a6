import numpy as np
import pytest
import tensorflow as tf

from tests.core.guards.files import numbers, read, unknown_step
from tfrobust import Fault, FaultLog, FaultPolicy, TooManyFaults, UsageError
from tfrobust.core.guards import LoadedSample, batch_loader, guarded_batches
from tfrobust.core.guards.batch_loader import WorkerShard
from tfrobust.core.guards.buffers import Buffers
from tfrobust.faults import FaultError, SampleId


class Numbers:
    """Every value of a sample is its number."""

    spec = tf.TensorSpec((4, 4), tf.float32), tf.TensorSpec((), tf.int32)
    files = faults = ()

    def __init__(self, total, bad=(), expected=(), warned=(), error=None):
        self.total, self.epoch = total, 0
        self.bad, self.expected, self.warned, self.error = bad, expected, warned, error

    def __len__(self):
        return self.total - len(self.expected)

    def draws(self, epoch):
        return np.arange(self.total)[:, None]

    def have_failed(self, draws):
        return np.isin(draws[:, 0], list(self.expected))

    def census(self):
        return []

    def identify(self, number):
        return SampleId(f"{number}.png")

    def sample(self, draw):
        number, path = draw[0], f"{draw[0]}.png"
        if number in self.bad:
            raise self.error or FaultError(
                Fault(code="truncated", stage="decode", path=path, message="cut")
            )
        warning = Fault(code="nodata", severity="warning", stage="check", path=path, message="")
        return LoadedSample(
            (np.full((4, 4), number, np.uint8), number), [warning] * (number in self.warned)
        )


@pytest.mark.parametrize("seed", range(8))
def test_batches_are_those_of_the_good_samples_whatever_was_expected(monkeypatch, seed):
    random = np.random.default_rng(seed)
    size, share = int(random.integers(1, 7)), seed / 8
    bad, expected = (set(np.flatnonzero(random.random(30) < share)) for _ in range(2))
    if seed % 2:  # Room for three samples, so that larger batches are loaded in parts.
        monkeypatch.setattr(batch_loader, "_MOST_RUN_BYTES", 220)
    log = FaultLog(echo=False)
    batches = list(guarded_batches(Numbers(30, bad, expected), size, fault_log=log))

    good = [number for number in range(30) if number not in bad]
    wanted = [good[start : start + size] for start in range(0, len(good), size)]
    assert [labels.numpy().tolist() for _, labels in batches] == wanted
    assert all(
        (images == labels.numpy()[:, None, None]).numpy().all() for images, labels in batches
    )
    assert [fault.path for fault in log] == [f"{number}.png" for number in sorted(bad)]


@pytest.mark.parametrize(
    "ending", [lambda d: d, lambda d: d.map(lambda x, y: (x / 1, y)), unknown_step]
)
def test_a_run_sees_the_faults_and_warnings(ending):
    batches, faults, source = read(ending(guarded_batches(Numbers(5, {1}, warned={2}), 2)))
    assert (numbers(batches, 0), source.account.dropped) == ([0, 2, 3, 4], 1)
    assert [(fault.code, fault.path) for fault in faults] == [
        ("truncated", "1.png"),
        ("nodata", "2.png"),
    ]


ENDINGS = [lambda batches: batches, lambda batches: batches.prefetch(1)]


@pytest.mark.parametrize("ending", ENDINGS)
def test_each_row_keeps_its_identity(ending):
    batches, _, source = read(ending(guarded_batches(Numbers(6, {0, 3}, expected={0}), 3)))
    paths = [[sample.path for sample in batch.samples] for batch in batches]
    assert paths == [["1.png", "2.png", "4.png"], ["5.png"]]
    assert (source.batch_size, source.length, source.account.total) == (3, 2, 6)
    assert source.has_stable_ids


@pytest.mark.parametrize("ending", ENDINGS)
def test_workers_load_their_own_share_alone(ending):
    dataset = ending(guarded_batches(Numbers(9, {2}), 4))
    shares = [read(dataset, share=WorkerShard(index, 2)) for index in range(2)]
    assert all(source.divided for _, _, source in shares)
    labels = [[batch.data[1].numpy().tolist() for batch in batches] for batches, _, _ in shares]
    assert labels == [[[0, 4], [6, 8]], [[1, 3], [5, 7]]]
    assert not read(ending(guarded_batches(Numbers(1), 4)), share=WorkerShard(1, 2))[0]


def test_a_sample_that_later_reads_well_no_longer_counts():
    source, log = Numbers(60), FaultLog(echo=False)
    dataset = guarded_batches(source, 4, fault_log=log, policy=FaultPolicy())
    for epoch in range(10):
        source.bad = range(epoch, 60, 10)
        assert sum(len(labels) for _, labels in dataset) == 54
    assert len(log) == 60


def test_failures_in_a_row_are_counted_across_batches():
    policy = FaultPolicy(max_fault_fraction=1, max_consecutive=5)
    assert len(read(guarded_batches(Numbers(20, range(3, 8)), 4), policy)[1]) == 5
    with pytest.raises(TooManyFaults, match="6 samples in a row"):
        read(guarded_batches(Numbers(20, range(3, 9)), 4), policy)


def test_an_endless_pipeline_of_bad_samples_ends():
    with pytest.raises(TooManyFaults):
        read(guarded_batches(Numbers(12, range(12), range(12)), 4).repeat())


@pytest.mark.parametrize("bad", [range(8), range(4), range(4, 8)])
def test_a_run_of_bad_samples_gives_no_empty_batch(bad):
    batches = guarded_batches(Numbers(8, bad), 4, fault_log=FaultLog(echo=False))
    assert [len(labels) for _, labels in batches] == [4] * (len(bad) == 4)


@pytest.mark.parametrize("kind", [NameError, ValueError])
@pytest.mark.parametrize("ending", ENDINGS)
def test_a_bug_of_the_source_is_raised_and_blames_no_file(kind, ending):
    log = FaultLog(echo=False)
    with pytest.raises(kind, match="planted"):
        read(ending(guarded_batches(Numbers(8, {5}, error=kind("planted")), 4, fault_log=log)))
    assert not list(log)


def test_a_zip_that_could_go_out_of_step_is_refused():
    sides = guarded_batches(Numbers(8), 4), guarded_batches(Numbers(8), 4)
    with pytest.raises(UsageError, match="out of step"):
        read(tf.data.Dataset.zip(sides))


def test_batches_that_are_kept_are_never_overwritten():
    dataset = guarded_batches(Numbers(60), 2)
    views = [np.asarray(images)[1:] for images, _ in dataset]
    cached = dataset.cache()
    for _ in range(2):
        assert [int(images[1, 0, 0]) for images, _ in cached] == list(range(1, 60, 2))
        list(dataset.skip(1))
    assert numbers(read(dataset)[0], 0) == list(range(60))
    assert [int(view[0, 0, 0]) for view in views] == list(range(1, 60, 2))


def test_memory_is_lent_again_only_when_its_last_view_is_gone():
    buffers = Buffers(256, spare=2)
    row = buffers.empty((4, 16), np.float32)[0]
    address = row.ctypes.data
    other = buffers.empty((4, 16), np.float32)
    assert address % 64 == 0
    assert not np.shares_memory(row, other)
    del row
    assert buffers.empty((2, 16), np.float32).ctypes.data == address
