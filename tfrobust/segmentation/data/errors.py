"""Why a file cannot be used."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from tfrobust.faults import Fault, Stage


class BadFileError(Exception):
    """Raised by code that need not know which sample it is reading.

    Attributes:
        path: The file at fault, where the image or the mask is made of several.
        item: The line at fault, in a text file.
    """

    def __init__(
        self, code: str, message: str, stage: Stage = "decode", item: int | None = None
    ) -> None:
        super().__init__(code, message, stage, item)
        self.code = code
        self.message = message
        self.stage = stage
        self.item = item
        self.path: str | None = None

    def as_fault(self, path: str) -> Fault:
        """Returns the record, which blames `path` unless another file is known to be at fault."""
        path = self.path or path
        return Fault(
            code=self.code, stage=self.stage, path=path, item=self.item, message=self.message
        )


def bad_annotation(message: str, line: int | None = None) -> BadFileError:
    """Returns the refusal of a shape or an annotation file."""
    return BadFileError("bad_annotation", message, "decode", line)


@contextlib.contextmanager
def in_file(path: str) -> Iterator[None]:
    """Puts a refusal on this one of a sample's files."""
    try:
        yield
    except BadFileError as bad_file:
        bad_file.path = bad_file.path or path
        raise
