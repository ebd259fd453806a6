"""Loads tensorflow-io, and TensorFlow with it, on meeting a file that needs it."""

from __future__ import annotations

import functools
import importlib
import importlib.util
from typing import Any

from tfrobust.corpus.raster import Refusal


def require_tensorflow_io() -> Any:
    """Returns the module, or refuses the file with the way to install it."""
    module = _load()
    if module is None:
        message = "DICOM and OpenEXR files need tensorflow-io: pip install 'tfrobust[io]'"
        raise Refusal("missing_decoder", message)
    return module


@functools.cache
def _load() -> Any:
    if importlib.util.find_spec("tensorflow_io") is None:
        return None
    try:
        module = importlib.import_module("tensorflow_io")
        # Its library loads on first use, and fails then beside a TensorFlow that it does not fit.
        return module if module.python.ops.core_ops.io_decode_dicom_image else None
    except (ImportError, NotImplementedError):
        return None
