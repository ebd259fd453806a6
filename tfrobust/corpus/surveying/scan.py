"""Inspects a data set in worker processes, decides its scheme, and judges every pair."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Callable, Sequence

from tfrobust.corpus.decoders.raster import Refusal
from tfrobust.corpus.images import ImageFormat, check_format, majority_format
from tfrobust.corpus.labels.class_list import read_class_list
from tfrobust.corpus.labels.inference import infer_scheme
from tfrobust.corpus.labels.scheme import LabelScheme
from tfrobust.corpus.labels.to_classes import read_summary
from tfrobust.corpus.options import LabelOptions, ReadLimits
from tfrobust.corpus.pairs import Corpus, Pair
from tfrobust.corpus.reader import all_labels_on_nodata, as_warnings, fault_of
from tfrobust.corpus.surveying.inspection import Inspection, Request, inspect
from tfrobust.corpus.surveying.workers import Crash, map_isolated
from tfrobust.faults import Fault, UsageError, counted, remedy_for

Progress = Callable[[int, int], object]
"""Is told how many pairs are done, and of how many."""


@dataclasses.dataclass(slots=True)
class Verdict:
    """All that is known of one pair. `class_pixels` has the classes that its mask holds."""

    pair: Pair
    found: Inspection
    class_pixels: dict[int, int] = dataclasses.field(default_factory=dict)

    @property
    def error(self) -> Fault | None:
        """The first error of the pair."""
        return next((fault for fault in self.found.faults if fault.severity == "error"), None)

    @property
    def usable(self) -> bool:
        """Whether the pair has no error."""
        return self.error is None


@dataclasses.dataclass(frozen=True)
class Scan:
    """The verdicts on a data set. `faults` has every finding, those of the pairing included."""

    verdicts: list[Verdict]
    scheme: LabelScheme
    image_format: ImageFormat
    faults: list[Fault]


def scan_corpus(
    corpus: Corpus,
    *,
    labels: LabelOptions,
    limits: ReadLimits,
    jobs: int | None = None,
    progress: Progress | None = None,
    wants_image: Callable[[Pair], bool] = lambda pair: True,
    scheme: LabelScheme | None = None,
    image_format: ImageFormat | None = None,
    mask_bytes: int = 0,
) -> Scan:
    """Decodes every mask, and the images that `wants_image` picks, and judges the pairs.

    A `scheme` or an `image_format` that is given replaces the one that the files would show.
    A decoded mask is kept if it fits in an equal share of `mask_bytes`.
    """
    list_path = labels.classes or corpus.class_list
    declared = read_class_list(list_path) if list_path and scheme is None else None
    pairs = [*corpus.pairs, *(Pair(path, path, "") for path in corpus.unlabelled)]
    share = mask_bytes // max(len(pairs), 1)
    requests = [Request(pair, limits.max_pixels, wants_image(pair), share) for pair in pairs]
    verdicts = _inspect_all(requests, limits, jobs, progress)
    slices = [
        Request(dataclasses.replace(each.pair, slice=index), limits.max_pixels)
        for each in verdicts
        for index in range(each.found.slices)
    ]
    if slices:
        verdicts = [each for each in verdicts if not each.found.slices]
        verdicts += _inspect_all(slices, limits, jobs, progress)
        verdicts.sort(key=lambda each: (each.pair.name, each.pair.image, each.pair.slice or 0))
    _refuse_unsupported(verdicts)

    faults = list(corpus.faults)
    if image_format is None:
        images = [each for each in verdicts if each.found.image is not None]
        images = [each for each in images if each.pair.split == "train"] or images
        image_format = majority_format([each.found.image for each in images if each.found.image])
    inferring = scheme is None
    if scheme is None:
        masks = [each.found.mask for each in verdicts if each.found.mask is not None]
        scheme, warnings = infer_scheme(masks, labels, declared)
        faults += warnings
    for verdict in verdicts:
        _judge(verdict, scheme, image_format)
    if inferring and declared is None:
        _warn_of_rare_labels([each for each in verdicts if each.class_pixels], scheme)
    faults += [fault for each in verdicts for fault in each.found.faults]
    return Scan(verdicts, scheme, image_format, _one_for_each_format(faults))


def _inspect_all(
    requests: Sequence[Request], limits: ReadLimits, jobs: int | None, progress: Progress | None
) -> list[Verdict]:
    results: dict[int, Inspection] = {}
    palettes: dict[bytes, bytes] = {}
    timeout = limits.decode_timeout
    for position, found in map_isolated(inspect, requests, timeout=timeout, jobs=jobs):
        if isinstance(found, Crash):
            found = _blame_crash(requests[position], found, timeout)
        elif found.mask is not None and found.mask.palette:
            shared = palettes.setdefault(found.mask.palette, found.mask.palette)
            found.mask = dataclasses.replace(found.mask, palette=shared)
        results[position] = found
        if progress is not None:
            progress(len(results), len(requests))
    return [Verdict(request.pair, results[i]) for i, request in enumerate(requests)]


def _blame_crash(request: Request, crash: Crash, timeout: float) -> Inspection:
    """Finds which file of the pair is at fault, by trying the mask without the image."""
    pair, path = request.pair, request.pair.image
    if pair.mask and not request.with_image:
        path = pair.mask
    elif pair.mask:
        alone = dataclasses.replace(request, pair=dataclasses.replace(pair, image=""))
        ((_, outcome),) = map_isolated(inspect, [alone], timeout=timeout)
        path = pair.mask if isinstance(outcome, Crash) else pair.image
    return Inspection(faults=(fault_of(pair, path, Refusal("decoder_crash", crash.reason)),))


def _judge(verdict: Verdict, scheme: LabelScheme, image_format: ImageFormat) -> None:
    pair, found = verdict.pair, verdict.found
    if found.image is not None:
        try:
            notes = check_format(found.image, image_format)
            found.faults += tuple(as_warnings(pair, pair.image, notes))
        except Refusal as refusal:
            found.faults += (fault_of(pair, pair.image, refusal),)
    if found.mask is not None:
        try:
            reading = read_summary(found.mask, scheme)
            measured = None if reading.thresholded else found.measured
            if measured and {reading.indices[i] for i in measured} == {scheme.ignore_index}:
                raise all_labels_on_nodata()
            found.faults += tuple(as_warnings(pair, pair.mask, reading.warnings))
            verdict.class_pixels = reading.class_pixels
        except Refusal as refusal:
            found.faults += (fault_of(pair, pair.mask, refusal),)
        found.mask = None  # Its memory serves the next verdict.


def _warn_of_rare_labels(verdicts: list[Verdict], scheme: LabelScheme) -> None:
    holders = collections.Counter(index for each in verdicts for index in each.class_pixels)
    most = min(max(2, len(verdicts) / 100), len(verdicts) / 8, 20)
    rare = {index for index, count in holders.items() if count <= most}
    for each in verdicts if rare and scheme.num_classes > 2 else ():
        notes = [
            f"{scheme.sources[index]} ({counted(each.class_pixels[index], 'pixel')}) is in "
            f"{holders[index]} of {len(verdicts):,} masks"
            for index in sorted(rare & each.class_pixels.keys())
        ]
        if notes:
            warning = ("rare_label", "the label " + "; ".join(notes))
            each.found.faults += tuple(as_warnings(each.pair, each.pair.mask, [warning]))


def _refuse_unsupported(verdicts: list[Verdict]) -> None:
    """Stops once, instead of at every file, where most of the data set cannot be read."""
    faults = [(each.pair, fault) for each in verdicts for fault in each.found.faults]
    banded = [f for pair, f in faults if f.code == "channel_mismatch" and f.path == pair.mask]
    if len(banded) * 2 > len(verdicts):
        raise UsageError(
            f"{banded[0].path}: {banded[0].message}. Save each mask as one band of class values."
        )
    lacking = [fault for _, fault in faults if fault.code == "missing_decoder"]
    decoded = sum(each.found.image is not None for each in verdicts)
    if len(lacking) > decoded:
        raise UsageError(f"{lacking[0].path}: {lacking[0].message}. {remedy_for(lacking[0].code)}")


def _one_for_each_format(faults: list[Fault]) -> list[Fault]:
    """Folds the files that want a missing decoder into one finding, which lists them."""
    lacking = [fault for fault in faults if fault.code == "missing_decoder"]
    if len(lacking) < 2:
        return faults
    others = tuple(fault.path for fault in lacking[1:] if fault.path)
    rest = [fault for fault in faults if fault.code != "missing_decoder"]
    return [*rest, dataclasses.replace(lacking[0], related=others)]
