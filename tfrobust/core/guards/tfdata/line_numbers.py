"""The line on which each record of a text file or a table starts."""

from __future__ import annotations

import bisect
import csv
import itertools
import threading
from collections.abc import Iterator

import tensorflow as tf


class LineNumbers:
    """Finds the line of each record in one file. A CSV file is read only as far as needed.

    Args:
        path: The file.
        header: Whether its first line is a header.
        delimiter: The separator of an uncompressed CSV file, whose quoted fields may span lines.
    """

    def __init__(self, path: str, header: bool, delimiter: str | None) -> None:
        self._header = int(header)
        self._rows = self._extra_lines(path, delimiter) if delimiter else iter(())
        self._seen = 0
        self._longer: list[int] = []  # A row is listed once for each line break inside it.
        self._lock = threading.Lock()

    def number_of(self, index: int) -> int:
        """Returns the line of a record, from 1."""
        row = index + self._header
        with self._lock:
            for extra in itertools.islice(self._rows, max(row - self._seen, 0)):
                self._longer += [self._seen] * extra
                self._seen += 1
        return 1 + row + bisect.bisect_left(self._longer, row)

    @staticmethod
    def _extra_lines(path: str, delimiter: str) -> Iterator[int]:
        with tf.io.gfile.GFile(path, "rb") as file:
            rows, line = (
                csv.reader((each.decode("latin-1") for each in file), delimiter=delimiter),
                0,
            )
            try:
                for _ in rows:
                    yield rows.line_num - line - 1
                    line = rows.line_num
            except (csv.Error, tf.errors.OpError):
                return  # The later rows are taken to be one line each.
