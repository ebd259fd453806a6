import collections
import contextlib
import gc
import os
import random
import signal
import sys
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import HealthCheck, settings

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
# Two workers share two cores, and tiny tensors gain nothing from more threads.
for variable in "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "TF_NUM_INTRAOP_THREADS":
    os.environ.setdefault(variable, "1")
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
# Tests compare bits and start several processes, so they run on the CPU. Those of `test_gpu.py`
# start a process that sees the GPUs again.
GPU_ENVIRONMENT = dict(os.environ)
os.environ["CUDA_VISIBLE_DEVICES"] = "-1"
# A shell starts a background job with SIGINT ignored, and the tests of Ctrl-C need it to arrive.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile(
    "quick", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")

# Tracing makes millions of objects, and each full collection would walk all of TensorFlow's too.
gc.set_threshold(50_000, 20, 20)

REPOSITORY = Path(__file__).parent.parent


@contextlib.contextmanager
def own_state():
    """A command that runs in this process sets variables and seeds, which must not outlive it."""
    import numpy as np  # Only now are its threads capped.

    gc.callbacks.clear()  # Hypothesis leaves one there, in which a Ctrl-C can get lost.
    random.seed(0)
    np.random.seed(0)
    with mock.patch.dict(os.environ):
        yield
    if context := sys.modules.get("tensorflow.python.eager.context"):
        sys.modules["tensorflow.python.framework.config"].disable_op_determinism()
        if context.global_seed() is not None:
            context.set_global_seed(None)


@pytest.fixture(autouse=True, scope="module")
def state_of_file():
    with own_state():
        yield


@pytest.fixture(autouse=True)
def state_of_test():
    with own_state():
        yield


@pytest.fixture(scope="session")
def shared_data():
    """The folder of real data sets, which are not part of the project."""
    folder = Path(os.environ.get("TFROBUST_DATA", REPOSITORY.parent / "shared" / "data"))
    if not folder.is_dir():
        pytest.skip("the real data sets are absent: set TFROBUST_DATA to their folder")
    return folder.resolve()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    cases = collections.Counter()
    for item in items:
        cases[name := item.nodeid.partition("[")[0]] += 1
        sampled = item.get_closest_marker("sampled")
        is_long = item.get_closest_marker("costly") or "shared_data" in item.fixturenames
        if is_long or (sampled and (cases[name] - 1) % sampled.args[0]):
            item.add_marker("slow")
