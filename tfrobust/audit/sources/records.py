"""TFRecord shards, plain or compressed, with no parser."""

from __future__ import annotations

import collections
import concurrent.futures
import contextlib
import dataclasses
import io
import os
import re
import zlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import xxhash

from tfrobust.audit.sources.one_pass import OnePass
from tfrobust.audit.sources.source import AuditedSample, Request, Source, label_counts
from tfrobust.audit.thumbnails import Thumbnails, thumbnail_of
from tfrobust.faults import Fault, SampleId, counted
from tfrobust.segmentation.data import ProgressCallback
from tfrobust.segmentation.data.errors import BadFileError
from tfrobust.segmentation.data.files import both_ends
from tfrobust.segmentation.data.formats import decode_stream
from tfrobust.segmentation.data.formats.registry import GZIP, HEAD_SIZE, diagnose, identify
from tfrobust.segmentation.data.formats.stacks import View
from tfrobust.segmentation.data.layouts.folder_names import Split, meaning_of, split_of
from tfrobust.segmentation.data.layouts.tree import read_tree
from tfrobust.segmentation.data.survey.workers import cores

_NAMED_SO = re.compile(r"(?i)\.(tfrec(ords?)?|records?)\b|-\d+-of-\d+(\.(gz|zlib|zz))?$")
_LABEL = re.compile(r"(?i)(label|class|target)s?(_?id)?$")
_RECORDS_AT_ONCE, _BYTES_AT_ONCE = 32, 2**21
_USUAL_SHARE = 0.9
_CHECK = View(only_checks=True)


class _Record(NamedTuple):
    """What is kept of an example.

    Attributes:
        features: The kind and the length of each, by name, or `None` if it does not parse.
        images: Each feature that holds an image, with its fault if it does not decode.
        others: What each other feature of bytes would be called, if an image were due there.
    """

    features: dict[str, tuple[str, int]] | None
    images: dict[str, tuple[str, str] | None]
    others: dict[str, tuple[str, str]]
    label: str | None = None
    digest: bytes = b""


def find(request: Request) -> Source | None:
    """Takes a shard, or a folder that holds shards and hardly any images."""
    if request.options.layout.keys() != {"data"} or not os.path.exists(request.data):
        return None
    top = os.path.abspath(request.data)
    if os.path.isfile(top):
        return RecordSource(request, os.path.dirname(top), [top]) if _is_shard(top) else None
    tree = read_tree(top)
    shards = list(filter(_is_shard, tree.others_ending("")))
    return RecordSource(request, top, shards) if len(shards) > len(tree.files()) else None


class RecordSource(Source):
    """Reads the framing as a run does, and decodes every embedded image."""

    noun = "record"

    def __init__(self, request: Request, root: str, shards: list[str]) -> None:
        super().__init__(request, root)
        self._shards = {path: _head_of(path) for path in shards}
        self._uncounted = 0

    def read(self, progress: ProgressCallback) -> list[AuditedSample]:
        found: dict[SampleId, _Record] = {}
        lost, known = [], dict[str, Any]()
        with concurrent.futures.ThreadPoolExecutor(self.request.jobs or cores()) as threads:
            for one_pass in self._passes(self._shards):
                for sample, record in _ahead(threads, self._inspect, one_pass):
                    features = known.setdefault(repr(record.features), record.features)
                    found[sample] = record._replace(features=features)
                    progress(len(found), len(found))
                account = one_pass.account
                self.faults += account.accountant.faults
                lost += [AuditedSample(sample, (fault,)) for sample, fault in account.losses()]
                self._uncounted += max(account.dropped - len(account.bad_samples()), 0)
        samples = list(self._judged(found))
        self.faults += [fault for each in samples for fault in each.faults]
        usable = (label for each in samples if each.usable for label in each.labels)
        self.classes = label_counts(collections.Counter(usable))
        return [*samples, *lost]

    def counts(self, samples: Sequence[AuditedSample]) -> tuple[int, list[AuditedSample]]:
        total, usable = super().counts(samples)
        return total + self._uncounted * (not self.request.exclusion), usable

    def thumbnails(self, wanted: Sequence[SampleId]) -> dict[SampleId, Thumbnails]:
        drawn, places = {}, {each for each in wanted if each.item is not None}
        shards = {
            each.path: self._shards[each.path] for each in places if each.path in self._shards
        }
        for batch in (batch for one_pass in self._passes(shards) for batch in one_pass):
            for sample, data in zip(batch.samples, batch.data.numpy(), strict=True):
                if sample in places:
                    features = _parsed(data) or {}
                    values = (
                        v for name in sorted(features) for v in features[name].bytes_list.value[:1]
                    )
                    drawn[sample] = Thumbnails(
                        *[*filter(lambda p: p is not None, map(self._picture, values))][:2]
                    )
        return drawn

    def _passes(self, shards: dict[Any, tuple[str, int]]) -> Iterator[OnePass]:
        import tensorflow as tf

        for kind in sorted({kind for kind, _ in shards.values()}):
            paths = [path for path, (own, _) in shards.items() if own == kind]
            usual = min(shards[path][1] for path in paths)
            size = min(_BYTES_AT_ONCE // (usual + 1) + 1, _RECORDS_AT_ONCE)
            records = tf.data.TFRecordDataset(paths, kind).batch(size)
            yield OnePass(records, self.request.exclusion)

    def _picture(self, data: bytes) -> Any:
        with contextlib.suppress(BadFileError):
            return thumbnail_of(
                decode_stream(io.BytesIO(data), self.request.limits.max_pixels, None)
            )
        return None

    def _inspect(self, data: bytes) -> _Record:
        if (features := _parsed(data)) is None:
            return _Record(None, {}, {})
        record, digest = _Record({}, {}, {}), xxhash.xxh3_128()
        assert record.features is not None
        for name in sorted(features):
            kind = features[name].WhichOneof("kind") or "bytes_list"
            values = getattr(features[name], kind).value
            record.features[name] = kind.removesuffix("_list"), len(values)
            if kind == "int64_list" and len(values) == 1 and _LABEL.search(name):
                record = record._replace(label=record.label or str(values[0]))
            for value in values if kind == "bytes_list" else ():
                if identify(value[:HEAD_SIZE]) is None:
                    record.others[name] = diagnose(value[:HEAD_SIZE])
                    continue
                digest.update(b"" if record.images else value)
                try:
                    decode_stream(
                        io.BytesIO(value), self.request.limits.max_pixels, None, view=_CHECK
                    )
                    record.images.setdefault(name, None)
                except BadFileError as bad_file:
                    record.images[name] = bad_file.code, bad_file.message
        return record._replace(
            digest=digest.digest() if record.images else xxhash.xxh3_128_digest(data)
        )

    def _judged(self, found: dict[SampleId, _Record]) -> Iterator[AuditedSample]:
        """Compares each example with what nearly all have. A list's length may vary by design."""
        parsed = [each for each in found.values() if each.features is not None]
        forms = collections.Counter(row for each in parsed for row in (each.features or {}).items())
        kinds = collections.Counter(
            (n, k) for each in parsed for n, (k, _) in (each.features or {}).items()
        )
        least = min(_USUAL_SHARE * len(parsed), max(len(parsed) - 1, 2))
        usual = {name: kind for (name, kind), count in kinds.items() if count >= least}
        lengths = {name: length for (name, (_, length)), count in forms.items() if count >= least}
        holders = collections.Counter(name for each in parsed for name in each.images)
        images = [name for name, count in holders.items() if count * 2 > len(parsed)]
        are_examples = len(parsed) * 2 > len(found)
        packing = ", ".join(sorted({kind or "plain" for kind, _ in self._shards.values()}))
        described = (
            f"{name} ({'image' if name in images else kind})" for name, kind in usual.items()
        )
        self.lines = [
            f"Layout: {counted(len(self._shards), 'TFRecord file')}, {packing}",
            f"Features: {', '.join(described) if are_examples else 'none that parse'}",
        ]
        for sample, record in found.items():
            own = record.features or {}
            problems = [
                (each[0], f"{name}: {each[1]}") for name, each in record.images.items() if each
            ]
            problems += [
                (record.others[n][0], f"{n}: {record.others[n][1]}")
                for n in images
                if n in record.others
            ]
            for name, kind in usual.items() if are_examples else ():
                if name not in own:
                    problems.append(("odd_features", f"it lacks the feature {name}"))
                elif own[name] != (kind, lengths.get(name, own[name][1])):
                    wanted = f"{lengths.get(name, 'any number')} of {kind}"
                    message = (
                        f"{name} has {own[name][1]} of {own[name][0]}, and the rest have {wanted}"
                    )
                    problems.append(("odd_features", message))
            if record.features is None and are_examples:
                problems = [("corrupt", "the record does not parse as an example")]
            faults = tuple(
                dataclasses.replace(
                    Fault(code=code, stage="decode", message=message).of(sample), label=record.label
                )
                for code, message in problems[:1]
            )
            labels = () if record.label is None else (record.label,)
            yield AuditedSample(
                sample, faults, self._split_of(sample), labels=labels, digest=record.digest
            )

    def _split_of(self, sample: SampleId) -> Split:
        place = os.path.relpath(sample.path or "", self.root)
        return meaning_of(os.path.basename(place)).split or split_of(place) or "train"


def _ahead(
    threads: concurrent.futures.Executor, inspect: Any, one_pass: OnePass
) -> Iterator[tuple[SampleId, _Record]]:
    """Inspects a few batches at a time, so that memory does not grow with the shards."""
    pending: collections.deque[Any] = collections.deque()
    for batch in one_pass:
        pending.append((batch.samples, threads.submit(list, map(inspect, batch.data.numpy()))))
        while len(pending) > 2 * cores():
            samples, records = pending.popleft()
            yield from zip(samples, records.result(), strict=True)
    for samples, records in pending:
        yield from zip(samples, records.result(), strict=True)


def _parsed(data: bytes) -> Any:
    """Returns the features of an example by name, or `None` if the record is none."""
    import tensorflow as tf
    from google.protobuf.message import DecodeError

    with contextlib.suppress(DecodeError):
        return tf.train.Example.FromString(data).features.feature or None
    return None


def _is_shard(path: str) -> bool:
    return bool(_NAMED_SO.search(os.path.basename(path))) and not path.endswith((".json", ".idx"))


def _head_of(path: str) -> tuple[str, int]:
    """Returns a shard's compression, and the bytes of its first record: any number, if damaged."""
    head, compression = both_ends(path, HEAD_SIZE)[:HEAD_SIZE], ""
    with contextlib.suppress(zlib.error):
        unpacked = zlib.decompressobj(32 + zlib.MAX_WBITS).decompress(head)
        if unpacked or head.startswith(GZIP):
            head, compression = unpacked, "GZIP" if head.startswith(GZIP) else "ZLIB"
    return compression, int.from_bytes(head[:8], "little")
