"""What the audit reads. Each kind of input has one file here, and one row in `SOURCES`.

Such a file has a function `find(request)`. It returns a `Source`, or `None` if the input is of
another kind.
"""

from __future__ import annotations

import importlib

from tfrobust.audit.sources.source import Request, Source

# They are asked in this order. The first two load TensorFlow, once an input is theirs.
SOURCES = ("inputs", "records", "class_folders", "pairs")


def source_for(request: Request) -> Source:
    """Returns the source that reads this kind of input."""
    modules = (importlib.import_module(f"{__name__}.{name}") for name in SOURCES)
    return next(filter(None, (module.find(request) for module in modules)))
