import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tfrobust.segmentation.data.images.resizing import resize_nearest, resize_smoothly
from tfrobust.segmentation.inputs.augmentation import Augmentation, cut_window

SIDES = st.tuples(st.integers(1, 70), st.integers(1, 70))


def cut(image, mask, size, seed, wanted_class=None, **changes):
    return cut_window(
        image,
        mask,
        size=size,
        augmentation=Augmentation(**changes),
        random=np.random.default_rng(seed),
        is_wanted=None if wanted_class is None else lambda part: part == wanted_class,
    )


@given(SIDES, SIDES, st.integers(0, 99), st.sampled_from([0, 30, 180]), st.sampled_from([1, 3]))
def test_image_and_mask_move_together(shape, size, seed, rotation, zoom):
    rows, columns = np.indices(shape)
    image = np.dstack([rows, columns]).astype(np.uint16)
    mask = (rows * 100 + columns).astype(np.uint16)
    changes = {"flip_horizontal": True, "flip_vertical": True, "scale": (1 / zoom, zoom)}
    window, labels = cut(image, mask, size, seed, rotation=rotation, **changes)
    assert labels.shape == size
    assert np.abs(window - np.dstack(np.divmod(labels, 100)).astype(float)).max() <= 0.501


@pytest.mark.parametrize("seed", range(10))
def test_a_wanted_class_is_in_the_window(seed):
    mask = np.zeros((1500, 1500), np.uint8)
    mask[1497, 3] = 2
    _, labels = cut(mask[..., None], mask, (32, 32), seed, wanted_class=2)
    assert (labels == 2).any()


@pytest.mark.parametrize(("dtype", "offset"), [(np.uint8, 100), (np.uint16, 40_000)])
def test_colour_changes_only_the_image_and_keeps_to_its_range(dtype, offset):
    mask = np.random.default_rng(0).integers(2, size=(16, 16), dtype=np.uint8)
    image = (mask[..., None].astype(dtype) * 40 + offset).astype(dtype)
    original = image.copy()
    window, labels = cut(image, mask, (16, 16), 1, colour=0.3)
    np.testing.assert_array_equal(labels, mask)
    np.testing.assert_array_equal(image, original)
    assert 0 < np.abs(window - image.astype(float)).max() < 30


@pytest.mark.parametrize("bands", [1, 2, 6])
def test_a_seed_gives_the_window_that_it_gave_in_the_release(bands):
    rows, columns = np.indices((40, 50))
    image = np.dstack([rows * band + columns for band in range(6)])[..., :bands].astype("float32")
    mask = (rows // 8 * 10 + columns // 8).astype(np.uint8)
    changes = {"flip_horizontal": True, "flip_vertical": True, "scale": (0.8, 1.25), "colour": 0.2}
    window, labels = cut(image, mask, (24, 32), 3, wanted_class=2, rotation=20, **changes)
    assert labels[::11, ::15].tolist() == [[30, 32, 34], [10, 12, 24], [0, 2, 4]]
    np.testing.assert_allclose(
        window[5, 7], [7.82, 26.44, 45.3, 64.32, 83.89, 99.15][:bands], atol=0.1
    )


def test_resizing_makes_up_no_label():
    mask = np.random.default_rng(0).choice([0, 7, 255], (20, 30)).astype(np.uint8)
    image = resize_smoothly(np.dstack([mask] * 4), (33, 17))
    labels = resize_nearest(mask, (33, 17))
    assert (image.shape, set(np.unique(labels))) == ((33, 17, 4), {0, 7, 255})
