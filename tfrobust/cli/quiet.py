"""Keeps TensorFlow's start-up lines off the terminal."""

from __future__ import annotations

import os

VERBOSE_VARIABLE = "TFROBUST_VERBOSE"


def quiet_tensorflow() -> None:
    """Silences TensorFlow's own log, in this process and its children."""
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
