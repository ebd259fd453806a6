"""TensorFlow's own warnings are dropped for a fault that is handled, and for nothing else."""

import os
import platform
import subprocess
import sys

import pytest

from tests.core.guards.files import write_pairs

SCRIPT = """
import ctypes, glob, os, sys
import tensorflow as tf
from tests.core.guards.files import decode
from tests.core.guards.files import read
from tfrobust.core.guards import native_log

def load(number):
    return number if number != 1 else open("absent")

paths = tf.data.Dataset.from_tensor_slices(sorted(glob.glob(sys.argv[1] + "/??.png")))
calls = tf.data.Dataset.range(3).map(lambda n: tf.numpy_function(load, [n], tf.int64))
print("START", file=sys.stderr)
with native_log.filtered():
    for dataset in (paths.map(decode), calls):
        read(dataset.batch(2))
    try:
        tf.io.read_file("nobody handles this")
    except tf.errors.NotFoundError:
        pass
    libc = ctypes.CDLL(None)
    libc.fputs(b"last words\\n", ctypes.c_void_p.in_dll(libc, "stderr"))
    os.kill(os.getpid(), 9)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="the filter needs the GNU C library")
@pytest.mark.slow
def test_a_handled_fault_prints_one_line_and_all_else_outlasts_even_a_crash(tmp_path):
    images, _ = write_pairs(tmp_path, 4)
    os.truncate(images[2], 45)
    environment = {**os.environ, "TF_CPP_MIN_LOG_LEVEL": "0"}
    command = [sys.executable, "-c", SCRIPT, tmp_path]
    said = subprocess.run(command, capture_output=True, text=True, env=environment).stderr
    lines = [
        line for line in said.split("START\n")[1].splitlines() if "End of sequence" not in line
    ]
    assert [line.split(":")[0] for line in lines if "02.png" in line or "absent" in line] == [
        "tfrobust"
    ] * 2
    assert not [line for line in lines if "INVALID_ARGUMENT" in line or "png_io" in line]
    assert "last words" in lines and any("nobody handles this" in line for line in lines)
