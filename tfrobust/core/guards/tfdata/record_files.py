"""Reads the rest of a file of records or lines in Python, after TensorFlow's reader has failed."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import re
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from tfrobust.core.guards import native_log, tf_private
from tfrobust.core.guards.causes import cause_of
from tfrobust.core.guards.fault_relay import FaultRelay
from tfrobust.core.guards.tfdata import cut_files
from tfrobust.core.guards.tfdata.cut_files import FRAME
from tfrobust.core.guards.tfdata.line_numbers import LineNumbers
from tfrobust.faults import Fault, SampleId, UsageError, counted

WHOLE_FILE = -1
_CHUNK = 2**20
_PLAUSIBLE_LENGTH = re.compile(rb"(?=(?!\0{4})....\0{4})", re.DOTALL)


@dataclasses.dataclass(frozen=True)
class RecordFormat:
    """How one of TensorFlow's readers splits a file into records.

    Attributes:
        kind: `tfrecord`, `text`, `csv` or `fixed`.
        open: Returns the reader of a file, given its name and a compression type.
        compression: The compression type that the user gave.
        header: Whether the first line of a CSV file is skipped.
        delimiter: The separator of a CSV file whose quoted fields may span lines.
        sizes: For `fixed`, the bytes of a record, of the header and of the footer.
    """

    kind: str
    open: Callable[[Any, str], tf.data.Dataset]
    compression: str
    header: bool = False
    delimiter: str | None = None
    sizes: Sequence[int] = ()


class LostRecords(NamedTuple):
    """Records that cannot be read: the fault, their number, and whether that number is exact."""

    fault: Fault
    records: int = 1
    is_exact: bool = True


class _Cut(NamedTuple):
    """The size of a file that is cut short, and the number of whole records in it."""

    size: int
    records: int


class RecordFile:
    """One file, which a pipeline may open many times."""

    def __init__(self, path: str, form: RecordFormat, relay: FaultRelay) -> None:
        self.path, self._format, self._relay = path, form, relay
        self._lines = LineNumbers(path, form.header, None if form.compression else form.delimiter)
        self._is_whole = False
        self._cut: _Cut | None = None

    def identify(self, index: int) -> SampleId:
        """Returns the identity of a record."""
        if index == WHOLE_FILE:
            return SampleId(self.path)
        is_text = self._format.kind in ("text", "csv")
        return SampleId(self.path, self._lines.number_of(index) if is_text else index)

    def check(self) -> LostRecords | None:
        """Returns the loss of the whole file, if it cannot be opened."""
        try:
            start = self._relay.outages.read(lambda: self._bytes(0, 2))
        except tf.errors.OpError as error:
            is_missing = isinstance(error, tf.errors.NotFoundError)
            cause = "the file is missing" if is_missing else cause_of(error)
            return LostRecords(
                self._fault("unreadable", f"{cause}, and all its records are lost"), 1, False
            )
        self._relay.outages.watch([self.path])
        is_text = self._format.kind in ("text", "csv")
        if is_text and start == b"\x1f\x8b" and not self._format.compression:
            raise self._misdeclared("GZIP")
        return None

    def most_records(self) -> int | None:
        """Returns how many records to read from a truncated compressed file, or `None` for all.

        Without this limit, TensorFlow would hand out the cut-off last record as a whole one.
        """
        if self._format.compression and self._format.kind != "tfrecord":
            return self._records_before_cut()
        return None

    def ending(self) -> tuple[int, LostRecords] | None:
        """After a normal end, returns the first missing index and the loss, if the file is cut."""
        if not (self._format.compression or self._format.kind == "tfrecord"):
            return None
        count = self._records_before_cut()
        return None if count is None else (count, self._cut_short(count))

    def after(self, count: int) -> Iterator[Any]:
        """Yields each record after the first `count`, and `LostRecords` for unreadable ones."""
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
        """Reads a truncated file of fixed-length records, which TensorFlow refuses whole."""
        (length, header, footer), outages = self._format.sizes, self._relay.outages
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

    def _cut_short(self, count: int) -> LostRecords:
        where = "its compressed stream" if self._format.compression else "a record"
        message = f"the file ends inside {where}; {_read(count)}, and the rest of the file is lost"
        return LostRecords(self._fault("truncated", message), 1, False)

    def _records_before_cut(self) -> int | None:
        """Returns the whole records in a truncated file, or `None` if it is not truncated."""
        try:
            if not self._is_whole:
                self._relay.outages.read(self._look_for_cut)
        except tf.errors.OpError:  # The reader will meet this error too, and report it.
            return None
        return self._cut.records if self._cut else None

    def _look_for_cut(self) -> None:
        form, path, size = self._format, self.path, tf.io.gfile.stat(self.path).length
        if self._cut and self._cut.size == size:
            return
        is_cut = (
            cut_files.stream_is_cut(path)
            if form.compression
            else not cut_files.ends_with_a_record(path)
        )
        self._is_whole, self._cut = not is_cut, _Cut(size, self._count_whole()) if is_cut else None

    def _count_whole(self) -> int:
        form = self._format
        if form.kind == "tfrecord":
            return sum(
                1 for _ in itertools.takewhile(tf.is_tensor, self._attempts(form.compression, 0))
            )
        size, lines = cut_files.bytes_and_lines(self.path, has_quotes=bool(form.delimiter))
        if form.kind != "fixed":
            return max(lines - form.header, 0)
        length, header, footer = form.sizes
        return max(size - header - footer, 0) // length

    def _read_on(self, count: int) -> Iterator[Any]:
        index, most = count, self.most_records()
        while True:
            began = time.monotonic()
            attempts = self._attempts(self._format.compression, count)
            for record in itertools.islice(attempts, index - count, most and most - count):
                if not isinstance(record, tf.errors.OpError):
                    yield record
                elif self._format.kind == "csv" and record.error_code == tf.errors.INVALID_ARGUMENT:
                    yield LostRecords(self._fault("input_error", cause_of(record)))
                else:
                    break
                index += 1
            else:
                if ending := self.ending():
                    yield ending[1]
                return
            if not self._relay.outages.wait(began):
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

    def _rest_lost(self, error: tf.errors.OpError, count: int) -> LostRecords:
        cause = cause_of(error).split(" (Is this even")[0]
        code, extent, lost = "truncated" if "truncated" in cause else "corrupt", "", 1
        if code == "corrupt" and self._format.compression and count:
            size = tf.io.gfile.stat(self.path).length
            if (used := self._packed_size(count)) < size:
                lost = max(round(count * (size - used) / used), 1)
                extent = f": {size - used:,} of {size:,} bytes, or about {counted(lost, 'record')}"
        read = f"{_read(count)}, and the rest of the file is lost{extent}"
        return LostRecords(self._fault(code, f"{cause}; {read}"), lost, False)

    def _packed_size(self, count: int) -> int:
        """Returns how many bytes of a compressed file hold its first `count` records."""
        extra = FRAME if self._format.kind == "tfrecord" else 1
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
        """Reads a TFRecord file. After damage, goes on at the next record with good checksums."""
        reader = self._relay.outages.read(lambda: tf_private.record_reader(self.path))
        size, offset, index = tf.io.gfile.stat(self.path).length, 0, 0
        while offset < size:
            began = time.monotonic()
            if (found := _record_at(reader, offset)) is not None:
                record, offset = found
                index += 1
                yield from [record] * (index > count)
            elif self._relay.outages.wait(began):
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

    def _damage(self, start: int, end: int, size: int, index: int, next_length: int) -> LostRecords:
        # If the length fields are intact, following them gives the exact number of lost records.
        offset, lost = start, 0
        while offset < end and (length := int.from_bytes(self._bytes(offset, 8), "little")):
            offset, lost = offset + FRAME + length, lost + 1
        if end == size and (
            size - start < FRAME or (size < offset and lost == 1 and length < 2**32)
        ):
            return self._cut_short(index)
        if not (is_exact := offset == end):
            lost = max(round((end - start) / (start / index if index else next_length or size)), 1)
        amount = f"{'' if is_exact else 'about '}{counted(lost, 'record')}"
        message = f"bytes {start:,} to {end:,} of {size:,} are damaged, which costs {amount}"
        return LostRecords(self._fault("corrupt", message), lost, is_exact)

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


def _read(count: int) -> str:
    return "1 record was read" if count == 1 else f"{count:,} records were read"


def _record_at(reader: Any, offset: int) -> tuple[bytes, int] | None:
    try:
        return reader.read(offset)
    except (tf.errors.OpError, IndexError):
        return None
