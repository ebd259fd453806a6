"""A folder of images with their masks or annotations, or of images alone."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Iterable, Sequence

from tfrobust.audit.sources.source import AuditedSample, ClassCount, Request, Source, ValueRange
from tfrobust.audit.thumbnails import Thumbnails, draw_pairs
from tfrobust.faults import SampleId
from tfrobust.segmentation.data import (
    DatasetFiles,
    ImageFormat,
    Pair,
    PairReport,
    ProgressCallback,
    describe_splits,
    exclusions_of,
    scan_dataset,
)
from tfrobust.segmentation.data.splits.holdout import divide
from tfrobust.segmentation.data.survey.digests import digests_of


def find(request: Request) -> Source | None:
    """Takes any folder. One whose layout is unclear is refused."""
    return PairSource(request, request.files)


class PairSource(Source):
    """Reads the files with the reader of training, in worker processes."""

    noun = "pair"
    has_masks = True

    def __init__(self, request: Request, files: DatasetFiles) -> None:
        super().__init__(request, files.root)
        lone = tuple(Pair(path, path, "") for path in files.unlabelled)
        self._excluded = exclusions_of(
            request.exclude, dataclasses.replace(files, pairs=files.pairs or lone)
        )
        self._files = dataclasses.replace(
            files,
            pairs=tuple(filter(self._is_kept, files.pairs)),
            unlabelled=tuple(each.image for each in lone if self._is_kept(each)),
            faults=tuple(f for f in files.faults if not self.excludes(SampleId(f.path, f.item))),
        )

    def read(self, progress: ProgressCallback) -> Iterable[AuditedSample]:
        request = self.request
        self._scan = scan = scan_dataset(
            self._files,
            labels=request.options.labels,
            cuts_scene=True,
            limits=request.limits,
            jobs=request.jobs,
            progress=progress,
        )
        scan.verdicts[:] = [each for each in scan.verdicts if self._is_kept(each.pair)]
        paired = [each for each in scan.verdicts if each.pair.mask]
        usable = [each for each in paired if each.usable]
        division = divide(
            [each.pair for each in usable],
            [each.pair for each in paired if not each.usable],
            request.options.split,
            lambda: digests_of(usable, scan.inspector, request.limits.max_pixels),
        )
        self.faults += [
            f
            for f in (*scan.faults, *division.faults)
            if not (f.path and self.excludes(SampleId(f.path, f.item)))
        ]
        self.lines += self._files.lines
        if paired:
            sizes = describe_splits(division.usable, division.how)
            self.lines += [*scan.lines, *division.lines, sizes]
            if hint := scan.better_task:
                self.lines.append(f"Note: {hint.evidence}. --task {hint.task} keeps that")
        elif any(each.found.image for each in scan.verdicts):
            self.lines.append(scan.lines[0])
        self.classes = self._count_classes(usable)
        self.details = {
            "scheme": scan.scheme,
            "image_format": scan.image_format,
            "samples": [each.pair for each in scan.verdicts],
        }
        assigned = {pair.id: pair.split for pair in (*division.usable, *division.unusable)}
        for each in scan.verdicts:
            yield AuditedSample(
                each.pair.id,
                each.found.faults,
                each.pair.split,
                held_out=assigned.get(each.pair.id),
                labels=tuple(scan.scheme.names[index] for index in each.class_pixels),
                ranges=_ranges(each, scan.image_format),
                digest=each.found.digest,
                sketch=each.found.sketch,
            )

    def counts(self, samples: Sequence[AuditedSample]) -> tuple[int, list[AuditedSample]]:
        return super().counts(() if self._files.unlabelled else samples)

    def thumbnails(self, wanted: Sequence[SampleId]) -> dict[SampleId, Thumbnails]:
        """A file that has crashed its decoder is not opened again."""
        known = {
            (
                path,
                pair.record if path == pair.mask and pair.record is not None else pair.id.item,
            ): pair
            for pair in (each.pair for each in self._scan.verdicts)
            for path in pair.files
        }
        codes = {(fault.code, fault.path) for fault in self.faults}
        pairs = {}
        for sample in wanted:
            path = sample.path or ""
            alone = Pair("", "", path) if ("missing_image", path) in codes else Pair("", path, "")
            whole = known.get((path, None)) or known.get((path, 0)) or alone
            pair = known.get((path, sample.item), whole)
            if path and not any(("decoder_crash", each) in codes for each in pair.files):
                pairs[sample] = pair
        drawn = draw_pairs(pairs.values(), self._scan.scheme, self.request.limits)
        return {sample: drawn[pair] for sample, pair in pairs.items()}

    def _is_kept(self, pair: Pair) -> bool:
        return not (self._excluded and self._excluded.covers(pair, self.root))

    def _count_classes(self, usable: list[PairReport]) -> list[ClassCount]:
        pixels: collections.Counter[int] = collections.Counter()
        for each in usable:
            pixels.update(each.class_pixels)
        classes = zip(self._scan.scheme.names, self._scan.scheme.sources, strict=True)
        return [ClassCount(name, source, pixels[n]) for n, (name, source) in enumerate(classes)]


def _ranges(report: PairReport, usual: ImageFormat) -> tuple[ValueRange, ...]:
    """No 8-bit image is an outlier, and nor is a volume that is scaled by its own values."""
    facts = report.found.image
    if facts is None or facts.dtype != usual.dtype or usual.dtype == "uint8" or usual.per_volume:
        return ()
    typical = abs(facts.mean) + facts.std
    return (ValueRange("", facts.lowest, facts.highest, typical, facts.lowest == facts.highest),)
