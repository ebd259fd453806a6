import subprocess
import sys

import keras
import numpy as np
import pytest
import tifffile
from PIL import Image

from tests.segmentation.inputs.folders import LEVELS, numbers_in, truncate, write_folder
from tfrobust import FaultLog, TooManyFaults, UsageError, fit_robust, segmentation_dataset


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    return write_folder(tmp_path_factory.mktemp("clean"), 12)


def tiny_model():
    model = keras.Sequential([keras.Input((None, None, 3)), keras.layers.Conv2D(3, 1)])
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    return model


def test_a_bad_pair_costs_only_itself_whether_found_early_or_late(tmp_path):
    write_folder(tmp_path, 12)
    early, log = truncate(tmp_path / "masks/003.png"), FaultLog()
    dataset = segmentation_dataset(tmp_path, batch_size=4, fault_log=log)
    late = truncate(tmp_path / "images/007.png")

    assert sorted(numbers_in(dataset)) == [0, 1, 2, 4, 5, 6, 8, 9, 10, 11]
    assert [len(masks) for _, masks in dataset] == [4, 4, 2]
    assert [(fault.code, fault.path) for fault in log] == [
        ("truncated", early),
        ("truncated", late),
    ]

    history = fit_robust(tiny_model(), dataset, epochs=2, verbose=0)
    assert {fault.path for fault in history.faults} == {early, late}
    assert [(each.samples, each.dropped_samples) for each in history.counts] == [(10, 2)] * 2


def test_a_mask_that_changes_after_the_survey_is_read_anew(tmp_path):
    write_folder(tmp_path, 4)
    log = FaultLog()
    dataset = segmentation_dataset(tmp_path, shuffle=False, fault_log=log)
    Image.fromarray(np.full((32, 32), 2, np.uint8)).save(tmp_path / "masks/000.png")
    cut = truncate(tmp_path / "masks/001.png")
    (tmp_path / "masks/002.png").unlink()

    ((images, masks),) = dataset.as_numpy_iterator()
    assert (masks[0] == 2).all()
    np.testing.assert_array_equal(LEVELS[masks[1]], images[1, ..., 0])
    assert [(fault.code, fault.path) for fault in log] == [
        ("truncated", cut),
        ("unreadable", str(tmp_path / "masks/002.png")),
    ]


def test_pairs_that_the_survey_rejects_count_toward_the_limit(tmp_path):
    write_folder(tmp_path, 24)
    for number in range(12):
        truncate(tmp_path / f"masks/{number:03}.png")
    with pytest.raises(TooManyFaults, match="of 24 samples"):
        fit_robust(tiny_model(), segmentation_dataset(tmp_path), verbose=0)


def test_a_folder_of_bad_files_ends_in_a_message(tmp_path):
    for path in (write_folder(tmp_path, 3) / "images").iterdir():
        truncate(path)
    with pytest.raises(UsageError, match="no usable pair"):
        segmentation_dataset(tmp_path)


def test_each_pass_differs_and_a_seed_replays_them(clean):
    def passes(seed):
        dataset = segmentation_dataset(clean, batch_size=12, crop_size=16, augment=True, seed=seed)
        return [images for _ in range(2) for images, _ in dataset.as_numpy_iterator()]

    first, second = passes(1)
    assert not np.array_equal(first, second)
    np.testing.assert_array_equal(passes(1), [first, second])
    assert not np.array_equal(passes(2)[0], first)


def test_an_iterator_that_is_never_read_changes_no_order(clean):
    peeked, untouched = segmentation_dataset(clean), segmentation_dataset(clean)
    idle = iter(peeked)
    assert [numbers_in(peeked) for _ in range(2)] == [numbers_in(untouched) for _ in range(2)]
    del idle


def test_plain_fit_reads_it(clean):
    history = tiny_model().fit(segmentation_dataset(clean), epochs=2, verbose=0, shuffle=False)
    assert np.isfinite(history.history["loss"]).all()


def test_the_splits_divide_the_folder(clean):
    train, val = (numbers_in(segmentation_dataset(clean, split=name)) for name in ("train", "val"))
    assert val
    assert sorted(train + val) == list(range(12))


@pytest.mark.parametrize(("options", "size"), [({}, (32, 40)), ({"crop_size": 24}, (24, 24))])
def test_mixed_sizes_share_a_batch_with_their_own_masks(tmp_path, options, size):
    write_folder(tmp_path, 6, [(8, 12), (32, 40), (64, 48)])
    ((images, masks),) = segmentation_dataset(tmp_path, **options).as_numpy_iterator()
    assert (images.shape, images.dtype, masks.dtype) == ((6, *size, 3), np.float32, np.int32)
    assert np.mean(np.abs(images[..., 0] - LEVELS[masks]) < 40) > 0.9


def test_sixteen_bit_stacks_keep_their_values(tmp_path):
    stack = np.random.default_rng(0).integers(60_000, size=(5, 16, 16), dtype=np.uint16)
    for folder, pages in ("images", stack), ("masks", (stack > 30_000).astype(np.uint8)):
        (tmp_path / folder).mkdir()
        tifffile.imwrite(tmp_path / folder / "a.tif", pages, photometric="minisblack")
    ((images, masks),) = segmentation_dataset(tmp_path, shuffle=False).as_numpy_iterator()
    np.testing.assert_array_equal(images[..., 0], stack)
    np.testing.assert_array_equal(masks, stack > 30_000)


@pytest.mark.parametrize("wrong", [{"split": "dev"}, {"batch_size": 0}, {"resize": (1, 2, 3)}])
def test_wrong_arguments_are_named(clean, wrong):
    with pytest.raises(UsageError, match=next(iter(wrong))):
        segmentation_dataset(clean, **wrong)


FAILING_SCRIPT = """
import sys, time
from tfrobust import segmentation_dataset
from tfrobust.segmentation.inputs import loader

def read_slowly(*arguments, read=loader.read_pair):
    time.sleep(0.3)
    return read(*arguments)

def main():
    loader.read_pair = read_slowly
    batches = iter(segmentation_dataset(sys.argv[1], batch_size=2))
    next(batches)
    raise LookupError("the user's bug")

main()
"""


@pytest.mark.slow
def test_a_script_that_fails_while_files_are_read_ahead_still_exits(clean):
    command = [sys.executable, "-c", FAILING_SCRIPT, clean]
    result = subprocess.run(command, capture_output=True, text=True, timeout=100)
    assert (result.returncode, result.stderr.splitlines()[-1]) == (1, "LookupError: the user's bug")
