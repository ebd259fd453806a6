"""Any input of `fit_robust`: a pipeline, a `PyDataset`, a generator, or arrays."""

from __future__ import annotations

import collections
import dataclasses
import math
import os
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from tfrobust.audit.sources.one_pass import OnePass
from tfrobust.audit.sources.rows import arrays_in, row_digests, row_labels, row_ranges
from tfrobust.audit.sources.source import (
    AuditedSample,
    Request,
    Source,
    common_folder,
    label_counts,
)
from tfrobust.audit.thumbnails import Thumbnails, draw_files
from tfrobust.faults import Fault, SampleId
from tfrobust.segmentation.data import ProgressCallback

if TYPE_CHECKING:
    from tfrobust.core.training.batches import Batch

_ODD_SHARE = 0.05
_USUAL_SHARE = 0.25  # NaN in so many samples stands for a missing value.
_MOST_LABELS = 1000
_FEWEST_VALUES = 4  # Smaller samples are alike by chance.


def find(request: Request) -> Source | None:
    """Takes whatever is not a path."""
    if request.data is None or isinstance(request.data, str | os.PathLike):
        return None
    return InputSource(request, "")


class InputSource(Source):
    """Needs no model. What fails to load is what a run would leave out."""

    def read(self, progress: ProgressCallback) -> list[AuditedSample]:
        one_pass, samples = (
            OnePass(self.request.data, self.request.exclusion),
            list[AuditedSample](),
        )
        self._counts: list[dict[str, int]] = []
        self._shapes: list[tuple[Any, ...]] = []
        self._known: dict[Any, Any] = {}
        for batch in one_pass:
            samples += self._measured(batch)
            progress(len(samples), max(one_pass.account.total or 0, len(samples)))
        self._check_values(samples)
        self._count_classes(samples)
        account = one_pass.account
        self._uncounted = account.dropped * (not self.request.exclusion) - len(
            account.bad_samples()
        )
        self.faults = [*account.accountant.faults, *(f for each in samples for f in each.faults)]
        self.root = common_folder(each.id.path for each in samples)
        shapes = collections.Counter(self._shapes).most_common(1)
        usual = ", ".join(map(str, shapes[0][0])) if shapes else "nothing could be read"
        self.lines = [
            f"Input: a {type(self.request.data).__name__.strip('_')}",
            f"A sample: {usual}",
        ]
        self.lines += [one_pass.note] * bool(one_pass.note)
        lost = (
            AuditedSample(s, (f,), labels=tuple(account.labels_of(s))) for s, f in account.losses()
        )
        return [*samples, *lost]

    def counts(self, samples: Sequence[AuditedSample]) -> tuple[int, list[AuditedSample]]:
        """A batch or a file that is lost whole has samples that cannot be named."""
        total, usable = super().counts(samples)
        return total + max(self._uncounted, 0), usable

    def thumbnails(self, wanted: Sequence[SampleId]) -> dict[SampleId, Thumbnails]:
        return draw_files(wanted, self.request.limits)

    def _measured(self, batch: Batch) -> Iterator[AuditedSample]:
        x, *rest = batch.data if isinstance(batch.data, tuple) else (batch.data,)
        inputs, targets = arrays_in(x, batch.size), arrays_in(rest[:1], batch.size)
        labels = row_labels(targets[0]) if len(targets) == 1 else None
        self.has_masks |= labels is not None and targets[0].ndim > 2
        parts = [
            (f"input {n + 1}" if inputs[1:] else "the input", each) for n, each in enumerate(inputs)
        ]
        parts += [
            ("the target", each) for each in targets if labels is None or each.dtype.kind == "f"
        ]
        columns = [
            row_ranges(name, each) for name, each in parts if each.dtype.kind in "iuf" and each.size
        ]
        is_telling = sum(each[0].size for each in inputs) >= _FEWEST_VALUES
        digests = row_digests(x, batch.size) if is_telling else [b""] * batch.size
        shapes = tuple(f"{each.dtype} {each.shape[1:]}" for each in (*inputs, *targets))
        self._shapes += [self._known.setdefault(shapes, shapes)] * batch.size
        self._counts += labels or [{}] * batch.size
        for row, sample in enumerate(batch.samples):
            ranges = tuple(column[row] for column in columns)
            names = tuple(labels[row]) if labels else ()
            yield AuditedSample(sample, labels=names, ranges=ranges, digest=digests[row])

    def _check_values(self, samples: list[AuditedSample]) -> None:
        """Finds NaN and odd shapes. Where many samples have one, it is taken to be meant."""
        broken = [
            (s, r.part)
            for s in samples
            for r in s.ranges
            if not math.isfinite(r.lowest + r.highest)
        ]
        counts = collections.Counter(part for _, part in broken)
        for sample, part in broken:
            sample.ranges = ()
            if counts[part] <= max(_USUAL_SHARE * len(samples), 1):
                _add(sample, "non_finite", "error", f"{part} holds NaN or infinity")
            elif sample is next(first for first, own in broken if own == part):
                message = f"{part} holds NaN or infinity in {counts[part]:,} samples, as if meant"
                _add(sample, "non_finite", "warning", message)
        shapes = collections.Counter(self._shapes)
        usual = max(shapes, key=shapes.__getitem__, default=())
        for sample, own in zip(samples, self._shapes, strict=True):
            if (
                own != usual
                and len(samples) - shapes[usual]
                <= max(_ODD_SHARE * len(samples), 32)
                < shapes[usual]
            ):
                message = f"its batch has {', '.join(own)}, and most have {', '.join(usual)}"
                _add(sample, "shape_mismatch", "warning", message)

    def _count_classes(self, samples: list[AuditedSample]) -> None:
        """Whole numbers that hardly repeat are amounts, and no classes."""
        totals: collections.Counter[str] = collections.Counter()
        for sample, counts in zip(samples, self._counts, strict=True):
            totals.update(counts if sample.usable else ())
        is_amount = len(totals) > (_MOST_LABELS if self.has_masks else max(len(samples) / 2, 20))
        self.classes = [] if is_amount else label_counts(totals)
        for sample in samples:
            sample.labels = () if is_amount else sample.labels
            if self.classes:
                sample.ranges = tuple(each for each in sample.ranges if each.part != "the target")


def _add(sample: AuditedSample, code: str, severity: Any, message: str) -> None:
    fault = Fault(code=code, severity=severity, stage="check", message=message).of(sample.id)
    label = sample.labels[0] if len(sample.labels) == 1 else None
    sample.faults += (dataclasses.replace(fault, label=label),)
