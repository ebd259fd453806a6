import concurrent.futures
import time

import numpy as np
import pytest

from tfrobust.inputs.cache import PixelCache


@pytest.mark.parametrize(
    ("limit", "loaded"), [(0, "abacab"), (5, "abacab"), (20, "abcb"), (99, "abc")]
)
def test_it_keeps_what_was_used_last_within_its_limit(limit, loaded):
    cache, loads = PixelCache(limit), []
    for key in "abacab":
        cache.get(key, lambda key=key: loads.append(key) or np.zeros(10, np.uint8))
        assert cache.nbytes <= max(limit, 10)
    assert "".join(loads) == loaded


def test_threads_share_one_load():
    cache, loads = PixelCache(100), []

    def load():
        loads.append(time.sleep(0.05))
        return np.zeros(1)

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: cache.get("a", load), range(4)))
    assert len(loads) == 1
