"""The one test that sees this machine's GPUs. It skips where TensorFlow can use none."""

import json
import subprocess
import sys

import pytest

from tests.conftest import GPU_ENVIRONMENT, REPOSITORY
from tfrobust.core.supervisor.gpus import installed_gpus
from tfrobust.serving import read_bundle

PROBE = "import sys, tensorflow as tf; sys.exit(not tf.config.list_physical_devices('GPU'))"


def python(*arguments):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, env=GPU_ENVIRONMENT, capture_output=True, text=True)


def test_a_run_on_a_gpu_learns_and_exports(tmp_path):
    if not installed_gpus() or python("-c", PROBE).returncode:
        pytest.skip("there is no GPU that TensorFlow can use")
    (tmp_path / "small.toml").write_text("filters = 8\ndepth = 2\nepochs = 8")
    options = "--out", tmp_path / "run", "--config", tmp_path / "small.toml"
    done = python("-m", "tfrobust", "train", REPOSITORY / "samples" / "nuclei", *options)
    assert done.returncode == 0 and " GPU" in done.stderr, done.stderr
    assert json.loads((tmp_path / "run" / "metrics.json").read_text())["mean_iou"] > 0.6
    assert read_bundle(tmp_path / "run").onnx_problem is None
