"""Imports the libraries that only some installations have."""

import importlib
from typing import Any

from tfrobust.faults import UsageError

EXTRA_OF_MODULE = {"rasterio": "geo", "shapely": "geo", "pyogrio": "geo", "SimpleITK": "medical"}


def optional(module: str, purpose: str) -> Any:
    """Returns a module of an extra, or raises `UsageError` with the command that installs it."""
    try:
        return importlib.import_module(module)
    except ImportError:
        extra = EXTRA_OF_MODULE[module.partition(".")[0]]
        raise UsageError(
            f"{purpose} needs the extra {extra}: pip install 'tfrobust[{extra}]'"
        ) from None
