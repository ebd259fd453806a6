"""Runs a command that has no network but loopback. A TensorFlow worker listens on every address."""

import subprocess
import sys

import pytest

_RAISE_LOOPBACK = (
    "import fcntl, os, socket, struct, sys;"
    "fcntl.ioctl(socket.socket(), 0x8914, struct.pack('16sH22x', b'lo', 0x41));"
    "os.execv(sys.argv[1], sys.argv[1:])"
)


def on_loopback(*command):
    """Returns `command` wrapped in a network namespace, or skips where there can be none."""
    prefix = ["unshare", "--map-root-user", "--net", sys.executable, "-c", _RAISE_LOOPBACK]
    try:
        subprocess.run([*prefix, sys.executable, "-c", ""], check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError):
        pytest.skip("a cluster is tested only in a network namespace, and none can be made here")
    return [*prefix, *map(str, command)]
