"""Files to pixels. Each module here decodes one family of formats, and is imported on need."""

from __future__ import annotations

import dataclasses
import errno
import importlib
import os
import stat
import time
from typing import BinaryIO

from tfrobust.corpus.decoders.formats import (
    FORMAT_OF_EXTENSION,
    FORMATS,
    HEAD_SIZE,
    diagnose,
    identify,
)
from tfrobust.corpus.decoders.raster import Raster, Refusal

_RETRY_DELAYS = (0.05, 0.2, 0.5)
_LASTING_ERRORS = {errno.ENOENT, errno.EACCES, errno.EPERM, errno.ELOOP, errno.ENOTDIR}


def decode_file(path: str, *, max_pixels: int, page: int | None = None) -> Raster:
    """Decodes a file in full, whatever its extension says.

    Args:
        path: The file.
        max_pixels: The size past which it is refused.
        page: The page of a stack. With `None`, the first, and `Raster.pages` tells of the others.

    Raises:
        Refusal: The file cannot be used.
    """
    delays = iter(_RETRY_DELAYS)
    while True:
        try:
            with _open_regular(path) as file:
                return _decode(file, path, max_pixels, page)
        except OSError as error:
            delay = None if error.errno in _LASTING_ERRORS else next(delays, None)
            if delay is None:
                dangling = error.errno == errno.ENOENT and os.path.islink(path)
                reason = "the link leads nowhere" if dangling else error.strerror or str(error)
                raise Refusal("unreadable", reason, "read") from None
            time.sleep(delay)


def _open_regular(path: str) -> BinaryIO:
    if not stat.S_ISREG(os.stat(path).st_mode):  # Opening a named pipe would wait for ever.
        raise Refusal("unreadable", "this is a pipe, device or folder, not a file", "read")
    return open(path, "rb")


def _decode(file: BinaryIO, path: str, max_pixels: int, page: int | None) -> Raster:
    head = file.read(HEAD_SIZE)
    name = identify(head)
    if name is None:
        raise Refusal(*diagnose(head))
    file.seek(0)
    decoder = importlib.import_module(f"{__name__}.{FORMATS[name].decoder}")
    try:
        raster: Raster = decoder.decode(file, max_pixels, page)
    except Refusal:
        raise
    except MemoryError:
        raise Refusal("too_large", "the pixels do not fit in memory") from None
    except Exception as error:  # Decoders raise every kind of exception on damaged input.
        if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):
            raise
        reason = str(error) or type(error).__name__
        cut = isinstance(error, EOFError) or "truncated" in reason.lower()
        raise Refusal("truncated" if cut else "corrupt", f"bad {name} data: {reason}") from None
    if (page or 0) >= raster.pages:
        raise Refusal("multi_page", f"the file has no page {(page or 0) + 1}", "check")
    extension = os.path.splitext(path)[1]
    if FORMAT_OF_EXTENSION.get(extension.lower(), name) != name:
        warning = ("wrong_extension", f"this {extension} file holds {name} data")
        return dataclasses.replace(raster, warnings=(*raster.warnings, warning))
    return raster
