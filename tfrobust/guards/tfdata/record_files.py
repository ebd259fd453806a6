"""Reads on in Python where TensorFlow's reader has met an error in a file of records or lines."""

from __future__ import annotations

import bisect
import csv
import dataclasses
import functools
import itertools
import re
import threading
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from tfrobust.faults import Fault, SampleId, UsageError, counted
from tfrobust.guards import native_log, tf_private
from tfrobust.guards.causes import cause_of
from tfrobust.guards.ledger import Ledger

WHOLE_FILE = -1
_CHUNK = 2**20
# A TFRecord is 8 bytes of length and 4 of their checksum, the data, and 4 of its checksum.
_FRAME = 16
_PLAUSIBLE_LENGTH = re.compile(rb"(?=(?!\0{4})....\0{4})", re.DOTALL)


@dataclasses.dataclass(frozen=True)
class Format:
    """How a reader of TensorFlow cuts a file into records.

    Attributes:
        kind: `tfrecord`, `text`, `csv` or `fixed`.
        open: Returns the reader of a file, given its name and a compression type.
        compression: The type that the user has declared.
        header: Whether the first line of a table is passed over.
        delimiter: What separates the fields of a table that may quote line breaks.
        sizes: The bytes of each record, of the header and of the footer, where they are fixed.
    """

    kind: str
    open: Callable[[Any, str], tf.data.Dataset]
    compression: str
    header: bool = False
    delimiter: str | None = None
    sizes: Sequence[int] = ()


class Loss(NamedTuple):
    """Records that cannot be read: how many, and whether that number is sure."""

    fault: Fault
    records: int = 1
    is_exact: bool = True


class RecordFile:
    """One file, which a pipeline may open many times."""

    def __init__(self, path: str, form: Format, ledger: Ledger) -> None:
        self.path, self._format, self._ledger = path, form, ledger
        self._lines = _Lines(path, form)

    def identify(self, index: int) -> SampleId:
        """Returns the identity of a record."""
        if index == WHOLE_FILE:
            return SampleId(self.path)
        is_text = self._format.kind in ("text", "csv")
        return SampleId(self.path, self._lines.number_of(index) if is_text else index)

    def check(self) -> Loss | None:
        """Returns the loss of the whole file, if it cannot be opened."""
        try:
            start = self._ledger.outages.read(lambda: self._bytes(0, 2))
        except tf.errors.OpError as error:
            is_missing = isinstance(error, tf.errors.NotFoundError)
            cause = "the file is missing" if is_missing else cause_of(error)
            return Loss(
                self._fault("unreadable", f"{cause}, and all its records are lost"), 1, False
            )
        self._ledger.outages.watch([self.path])
        is_text = self._format.kind in ("text", "csv")
        if is_text and start == b"\x1f\x8b" and not self._format.compression:
            raise self._misdeclared("GZIP")
        return None

    def after(self, count: int) -> Iterator[Any]:
        """Yields each record after the first `count`, or a `Loss` in the place of some."""
        if count == 0 and self._format.kind == "tfrecord":
            for compression in {"", "GZIP", "ZLIB"} - {self._format.compression}:
                if not isinstance(next(self._attempts(compression, 0), None), tf.errors.OpError):
                    raise self._misdeclared(compression)
        if self._format.kind == "tfrecord" and not self._format.compression:
            return self._resynchronised(count)
        if self._format.kind == "fixed" and not self._format.compression:
            return self._whole_records(count)
        return self._read_on(count)

    def _whole_records(self, count: int) -> Iterator[Any]:
        """TensorFlow reads none of a file that does not end where a record does."""
        (length, header, footer), outages = self._format.sizes, self._ledger.outages
        index = count
        try:
            size = outages.read(lambda: tf.io.gfile.stat(self.path).length)
            whole, rest = divmod(max(size - header - footer, 0), length)
            for index in range(count, whole):
                yield outages.read(functools.partial(self._bytes, header + index * length, length))
        except tf.errors.OpError as error:
            yield self._rest_lost(error, index)
        else:
            yield from [self._cut_short(whole)] if rest or not whole else ()

    def _cut_short(self, count: int) -> Loss:
        read = f"{count:,} records were read, and the rest of the file is lost"
        return Loss(self._fault("truncated", f"the file ends inside a record; {read}"), 1, False)

    def _read_on(self, count: int) -> Iterator[Any]:
        index = count
        while True:
            began = time.monotonic()
            attempts = self._attempts(self._format.compression, count)
            for record in itertools.islice(attempts, index - count, None):
                if not isinstance(record, tf.errors.OpError):
                    yield record
                elif self._format.kind == "csv" and record.error_code == tf.errors.INVALID_ARGUMENT:
                    yield Loss(self._fault("input_error", cause_of(record)))
                else:
                    break
                index += 1
            else:
                return
            if not self._ledger.outages.wait(began):
                yield self._rest_lost(record, index)
                return

    def _attempts(self, compression: str, skipped: int) -> Iterator[Any]:
        options = tf.data.Options()
        options.autotune.enabled = options.experimental_optimization.inject_prefetch = False
        records = self._format.open(self.path, compression).skip(skipped)
        read = tf_private.reader_of(records.with_options(options))
        while True:
            try:
                yield read()
            except tf.errors.OutOfRangeError:
                return
            except tf.errors.OpError as error:
                native_log.handled(error)
                yield error

    def _rest_lost(self, error: tf.errors.OpError, count: int) -> Loss:
        cause = cause_of(error).split(" (Is this even")[0]
        code, extent, lost = "truncated" if "truncated" in cause else "corrupt", "", 1
        if code == "corrupt" and self._format.compression and count:
            size = tf.io.gfile.stat(self.path).length
            if (used := self._packed_size(count)) < size:
                lost = max(round(count * (size - used) / used), 1)
                extent = f": {size - used:,} of {size:,} bytes, or about {counted(lost, 'record')}"
        read = f"{count:,} records were read, and the rest of the file is lost{extent}"
        return Loss(self._fault(code, f"{cause}; {read}"), lost, False)

    def _packed_size(self, count: int) -> int:
        """Returns how many bytes of a compressed file hold its first `count` records."""
        extra = _FRAME if self._format.kind == "tfrecord" else 1
        records = itertools.islice(self._attempts(self._format.compression, 0), count)
        left = sum(
            extra + len(str(each) if self._format.kind == "csv" else each.numpy())
            for each in records
        )
        unpacker, used = zlib.decompressobj(zlib.MAX_WBITS | 32), 0
        with tf.io.gfile.GFile(self.path, "rb") as file:
            while left > 0 and (packed := file.read(256)):
                used += len(packed)
                try:
                    left -= len(unpacker.decompress(packed))
                except zlib.error:
                    break
        return used

    def _resynchronised(self, count: int) -> Iterator[Any]:
        """Goes on after damage at the next record whose checksums hold."""
        reader = self._ledger.outages.read(lambda: tf_private.record_reader(self.path))
        size, offset, index = tf.io.gfile.stat(self.path).length, 0, 0
        while offset < size:
            began = time.monotonic()
            if (found := _record_at(reader, offset)) is not None:
                record, offset = found
                index += 1
                yield from [record] * (index > count)
            elif self._ledger.outages.wait(began):
                reader = tf_private.record_reader(self.path)
            else:
                resumed, length = self._next_record(reader, offset, size)
                loss = self._damage(offset, resumed, size, index, length)
                offset, index = resumed, index + loss.records
                yield loss

    def _next_record(self, reader: Any, damaged: int, size: int) -> tuple[int, int]:
        """Returns the offset and the framed length of the next good record, or the file's end."""
        for start in range(damaged + 1, size, _CHUNK):
            for match in _PLAUSIBLE_LENGTH.finditer(self._bytes(start, _CHUNK + 7)):
                if found := _record_at(reader, offset := start + match.start()):
                    return offset, found[1] - offset
        return size, 0

    def _damage(self, start: int, end: int, size: int, index: int, next_length: int) -> Loss:
        # The lengths that have survived may lead from the first lost record to the next good one.
        offset, lost = start, 0
        while offset < end and (length := int.from_bytes(self._bytes(offset, 8), "little")):
            offset, lost = offset + _FRAME + length, lost + 1
        if end == size < offset and lost == 1 and length < 2**32:
            return self._cut_short(index)
        if not (is_exact := offset == end):
            lost = max(round((end - start) / (start / index if index else next_length or size)), 1)
        amount = f"{'' if is_exact else 'about '}{counted(lost, 'record')}"
        message = f"bytes {start:,} to {end:,} of {size:,} are damaged, which costs {amount}"
        return Loss(self._fault("corrupt", message), lost, is_exact)

    def _bytes(self, offset: int, count: int) -> bytes:
        with tf.io.gfile.GFile(self.path, "rb") as file:
            file.seek(offset)
            return file.read(count)

    def _fault(self, code: str, message: str) -> Fault:
        return Fault(code=code, stage="read", path=self.path, message=message)

    def _misdeclared(self, actual: str) -> UsageError:
        if not actual:
            return UsageError(f"{self.path} is not compressed. Drop the reader's compression_type.")
        return UsageError(
            f'{self.path} is compressed. Pass compression_type="{actual}" to its reader.'
        )


def _record_at(reader: Any, offset: int) -> tuple[bytes, int] | None:
    try:
        return reader.read(offset)
    except (tf.errors.OpError, IndexError):
        return None


class _Lines:
    """The line on which each record starts. A table's are read as far as they are asked for."""

    def __init__(self, path: str, form: Format) -> None:
        self._header = int(form.header)
        self._rows = (
            self._extra_lines(path, form.delimiter)
            if form.delimiter and not form.compression
            else iter(())
        )
        self._seen = 0
        self._longer: list[int] = []  # A row is listed once for each line break inside it.
        self._lock = threading.Lock()

    def number_of(self, index: int) -> int:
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
