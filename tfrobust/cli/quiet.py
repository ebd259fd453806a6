"""Keeps TensorFlow's start-up lines off the terminal.

Its log level silences most. The rest are written straight to file descriptor 2 while its
libraries load, before that level is read, so the import itself is filtered.
"""

from __future__ import annotations

import contextlib
import importlib.machinery
import os
import re
import sys
import tempfile
from collections.abc import Iterator
from types import ModuleType

VERBOSE_VARIABLE = "TFROBUST_VERBOSE"

_STARTUP_LINE = re.compile(
    rb"(?:WARNING: All log messages before absl::InitializeLog"
    rb"|[IWE]\d{4} [\d:.]+ +\d+ \S+:\d+\]"
    rb"|\d{4}-\d\d-\d\d [\d:.]+: [IWE] \S+:\d+\]"
    rb"|To enable the following instructions:"
    rb"|=== Source Location Trace: ===(?:.*\n\S+:\d+$)*).*\n+",
    re.MULTILINE,
)


def quiet_tensorflow() -> None:
    """Silences TensorFlow's own log, without importing it. A level that the user set is kept."""
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    if "tensorflow" not in sys.modules and _IMPORTER not in sys.meta_path:
        sys.meta_path.insert(0, _IMPORTER)


class _QuietLoader(importlib.machinery.SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        with _without_startup_lines():
            super().exec_module(module)


class _QuietImporter:
    """Finds TensorFlow where Python would, and has it loaded quietly."""

    def find_spec(self, name: str, *_: object) -> importlib.machinery.ModuleSpec | None:
        spec = importlib.machinery.PathFinder.find_spec(name) if name == "tensorflow" else None
        if spec is None or not isinstance(spec.loader, importlib.machinery.SourceFileLoader):
            return None
        spec.loader = _QuietLoader(name, spec.loader.path)
        return spec


_IMPORTER = _QuietImporter()


@contextlib.contextmanager
def _without_startup_lines() -> Iterator[None]:
    """Holds back standard error, then writes all of it if the block fails, or else what is news."""
    with contextlib.ExitStack() as stack:
        try:
            held = stack.enter_context(tempfile.TemporaryFile())
            terminal = stack.enter_context(open(os.dup(2), "wb"))
        except OSError:
            yield
            return
        sys.stderr.flush()
        os.dup2(held.fileno(), 2)
        has_succeeded = False
        try:
            yield
            has_succeeded = True
        finally:
            sys.stderr.flush()
            os.dup2(terminal.fileno(), 2)
            held.seek(0)
            terminal.write(_STARTUP_LINE.sub(b"", held.read()) if has_succeeded else held.read())
