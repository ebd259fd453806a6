import concurrent.futures
import time

import numpy as np
import pytest

from tfrobust.segmentation.data import Sample
from tfrobust.segmentation.data.geometry import Geometry
from tfrobust.segmentation.inputs.cache import PixelCache


def sample_of(key):
    """Ten bytes, all of which tell the key."""
    image, mask = np.full((1, 1, 2), ord(key), np.float32), np.full((1, 1), ord(key), np.uint16)
    return Sample(image, mask, (), Geometry((1, 1)))


@pytest.mark.parametrize(
    ("limit", "turnover", "loaded"),
    [
        (0, 0, "abacabcc"),
        (5, 0, "abacabc"),
        (20, 0, "abc"),
        (20, 10, "abcbc"),
        (20, 20, "abcbc"),
        (20, 99, "abcbc"),
        (99, 0, "abc"),
    ],
)
def test_it_keeps_the_first_and_the_last_used_within_its_limit(limit, turnover, loaded):
    cache, loads = PixelCache(limit, turnover=turnover), []
    for key in "abacabcc":
        found = cache.get(key, lambda key=key: loads.append(key) or sample_of(key))
        np.testing.assert_array_equal(found.image, sample_of(key).image, strict=True)
        np.testing.assert_array_equal(found.mask, sample_of(key).mask, strict=True)
        assert cache.nbytes <= limit + 10
    assert "".join(loads) == loaded


def test_a_set_of_twice_its_size_is_served_by_half_in_every_later_epoch():
    cache, random = PixelCache(100), np.random.default_rng(0)
    for epoch in range(3):
        loads = []
        for key in random.permutation(list("abcdefghijklmnopqrst")):
            cache.get(key, lambda key=key, loads=loads: loads.append(key) or sample_of(key))
        assert len(loads) <= (10 if epoch else 20)


def test_threads_share_one_load():
    cache, loads = PixelCache(100), []

    def load():
        loads.append(time.sleep(0.05))
        return sample_of("a")

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: cache.get("a", load), range(4)))
    assert len(loads) == 1
