"""The NVIDIA GPUs of this machine, found without loading TensorFlow."""

from __future__ import annotations

import itertools
import os
import re
import subprocess

VISIBLE_VARIABLE = "CUDA_VISIBLE_DEVICES"

_NAME = re.compile(r"\d+|(GPU|MIG)-\S+")


def visible_gpus() -> list[str]:
    """Returns a name for each GPU that this process may use, as `CUDA_VISIBLE_DEVICES` takes it."""
    if VISIBLE_VARIABLE not in os.environ:
        return installed_gpus()
    names = (name.strip() for name in os.environ[VISIBLE_VARIABLE].split(","))
    return list(itertools.takewhile(_NAME.fullmatch, names))  # CUDA stops at the first bad one.


def installed_gpus() -> list[str]:
    """Returns the UUID of each GPU that the driver reports."""
    command = ["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"]
    try:
        listing = subprocess.run(command, capture_output=True, text=True, timeout=30).stdout
    except (OSError, subprocess.TimeoutExpired):
        return []
    return re.findall(r"GPU-[\w-]+", listing)
