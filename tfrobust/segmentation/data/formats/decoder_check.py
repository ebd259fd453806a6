"""Runs a decoder, and decides whether a failure is the fault of the file or of the decoder.

Before a file is called damaged, the decoder has to read a known good file of the same format.
"""

from __future__ import annotations

import errno
import functools
import importlib
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

from tfrobust.segmentation.data.errors import BadFileError
from tfrobust.segmentation.data.extras import EXTRA_OF_MODULE
from tfrobust.segmentation.data.formats.decoded_file import DecodedFile
from tfrobust.segmentation.data.formats.label_volumes import as_labels
from tfrobust.segmentation.data.formats.registry import FORMATS
from tfrobust.segmentation.data.formats.stacks import AS_STORED, STACKS, Stack, View, stamp_of

_KNOWN_GOOD = Path(__file__).with_name("known_good")
_PIXELS_ENOUGH = 2**16
_PACKAGE = __name__.partition(".")[0]
_LIBRARY_OF_MODULE = {"PIL": "pillow"}


def decode_as(
    name: str, file: BinaryIO, max_pixels: int, page: int | None, view: View = AS_STORED
) -> DecodedFile:
    """Decodes a file of the format `name`. An error that is not the file's fault is raised as is.

    Raises:
        BadFileError: The file cannot be used.
    """
    try:
        return _decode(name, file, max_pixels, page, view)
    except MemoryError:
        raise BadFileError("out_of_memory", "the pixels do not fit in memory") from None
    except BadFileError as error:
        bad_file = error
    except Exception as error:  # Decoders raise every kind of exception on damaged input.
        is_io_error = isinstance(error, OSError) and error.errno not in (None, errno.EINVAL)
        if is_io_error or _is_bug(error):
            raise
        reason = str(error) or type(error).__name__
        cut = isinstance(error, EOFError) or "truncated" in reason.lower()
        bad_file = BadFileError("truncated" if cut else "corrupt", f"bad {name} data: {reason}")
    if bad_file.code in ("truncated", "corrupt"):
        check_decoder(name)
    raise bad_file


def check_decoder(name: str) -> None:
    """Decodes the known good file of a format. If that fails, the decoder's own error is raised."""
    try:
        with open(_KNOWN_GOOD / f"sample{FORMATS[name].extensions[0]}", "rb") as file:
            _decode(name, file, _PIXELS_ENOUGH, None, AS_STORED)
    except (BadFileError, OSError) as error:  # A caller would blame the user's file for these.
        raise RuntimeError(
            f"The {name} decoder fails on a sound file too ({error}), so the data is not to blame. "
            "Install tfrobust again."
        ) from error


def page_of(
    stamp: tuple[int, ...],
    unpack: Callable[[], Stack],
    max_pixels: int,
    page: int | None,
    view: View,
) -> DecodedFile:
    """Returns one slice of a stack, which is unpacked only if the cache lacks its `stamp`."""
    read = (lambda: as_labels(unpack())) if view.as_labels else unpack
    stack = STACKS.get(stamp and (stamp, view.as_labels), read)
    return stack.turned(view.turn).page(page, max_pixels)


def _decode(
    name: str, file: BinaryIO, max_pixels: int, page: int | None, view: View
) -> DecodedFile:
    try:
        decoder = importlib.import_module(f"{__package__}.{FORMATS[name].decoder}")
        if hasattr(decoder, "unpack"):  # Its files can only be decoded whole.
            unpack = functools.partial(decoder.unpack, file, max_pixels)
            return page_of(stamp_of(file), unpack, max_pixels, page, view)
        decode = getattr(decoder, "check", decoder.decode) if view.only_checks else decoder.decode
        decoded: DecodedFile = decode(file, max_pixels, page)
        return decoded
    except ImportError as error:
        module = (error.name or "").partition(".")[0]
        if module == _PACKAGE:
            raise
        library = _LIBRARY_OF_MODULE.get(module, module)
        remedy = f": pip install --force-reinstall {library}" if library else ""
        if module in EXTRA_OF_MODULE:
            remedy = f": pip install 'tfrobust[{EXTRA_OF_MODULE[module]}]'"
        message = f"a codec for {name} cannot be loaded ({error}){remedy}"
        raise BadFileError("missing_decoder", message) from None


def _is_bug(error: Exception) -> bool:
    """Returns whether an error comes from wrong code, whatever the file holds.

    A damaged file can leave a library's local variable unset, so that counts only in our own code.
    """
    if not isinstance(error, UnboundLocalError):
        return isinstance(error, (NameError, ImportError))
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    return bool(frame.f_globals["__name__"].startswith(f"{_PACKAGE}."))
