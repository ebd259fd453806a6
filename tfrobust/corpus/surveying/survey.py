"""What training must know before its first step: the scheme, the pairs and the statistics."""

from __future__ import annotations

import collections
import concurrent.futures
import dataclasses
import functools
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from tfrobust.corpus.decoders import decode_file
from tfrobust.corpus.decoders.raster import Refusal
from tfrobust.corpus.images import ImageFormat, as_picture, check_format, convert
from tfrobust.corpus.labels.scheme import LabelScheme
from tfrobust.corpus.layouts.vocabulary import Split
from tfrobust.corpus.options import DEFAULT_LABELS, DEFAULT_LIMITS, LabelOptions, ReadLimits
from tfrobust.corpus.pairs import Corpus, Pair
from tfrobust.corpus.reader import KeptMask
from tfrobust.corpus.splits.holdout import by_lot_alone, hold_out, lot
from tfrobust.corpus.stored import VERSION, check_version
from tfrobust.corpus.surveying.exclusions import Exclusions
from tfrobust.corpus.surveying.scan import Progress, scan_corpus
from tfrobust.corpus.surveying.workers import cores
from tfrobust.faults import Fault, UsageError, commonest_cause

_SAMPLED_IMAGES = 128
_CHECKED_FOR_VALIDATION = 16
_SAMPLED_PIXELS = 65_536
_KEPT_MASK_BYTES = 2**25


@dataclasses.dataclass(frozen=True, slots=True)
class SurveyedPair:
    """A pair in which no error was found, with its size and the pixels of each class it holds."""

    pair: Pair
    height: int
    width: int
    class_pixels: dict[int, int]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Survey:
    """A data set, ready to train on. Most images are still unread, and may yet fail.

    Attributes:
        pairs: The pairs with no error so far. Stacks have become slices.
        rejected: Each pair that has an error, in the split that it would have had, with that error.
        excluded: How many of those an audit's exclusions left out.
        scheme: How masks are read.
        image_format: How images are read.
        mean: The mean of each channel of the training images, in their own units.
        std: The standard deviation of each channel, never 0.
        held_out: Whether the validation split was made by a hash of the names.
        faults: The errors and warnings so far, those of the pairing included.
        lines: The layout, pairing rule, scheme and splits, in words.
        masks: Decoded masks by path, which spare the first epoch that work. They are not stored.
    """

    pairs: tuple[SurveyedPair, ...]
    rejected: dict[Pair, Fault]
    excluded: int
    scheme: LabelScheme
    image_format: ImageFormat
    mean: tuple[float, ...]
    std: tuple[float, ...]
    held_out: bool
    faults: tuple[Fault, ...]
    lines: tuple[str, ...]
    masks: dict[str, KeptMask] = dataclasses.field(default_factory=dict, compare=False, repr=False)

    def split(self, name: Split) -> list[SurveyedPair]:
        """Returns the pairs of one split."""
        return [each for each in self.pairs if each.pair.split == name]

    def to_dict(self) -> dict[str, Any]:
        """Returns the survey as JSON values."""
        return {
            "version": VERSION,
            "pairs": [
                {
                    **dataclasses.asdict(each.pair),
                    "size": [each.height, each.width],
                    "class_pixels": [list(item) for item in each.class_pixels.items()],
                }
                for each in self.pairs
            ],
            "rejected": [
                {**dataclasses.asdict(pair), "fault": fault.to_dict()}
                for pair, fault in self.rejected.items()
            ],
            "excluded": self.excluded,
            "scheme": self.scheme.to_dict(),
            "image_format": dataclasses.asdict(self.image_format),
            "mean": list(self.mean),
            "std": list(self.std),
            "held_out": self.held_out,
            "faults": [fault.to_dict() for fault in self.faults],
            "lines": list(self.lines),
        }

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Survey:
        """Reads what `to_dict` returned."""
        check_version(stored, "survey")

        def pair(row: Mapping[str, Any]) -> Pair:
            return Pair(row["name"], row["image"], row["mask"], row["split"], row["slice"])

        def error(row: Mapping[str, Any]) -> Fault:  # The first release stored none in the row.
            errors = (each for each in stored["faults"] if each["severity"] == "error")
            own = (each for each in errors if row["image"] in (each["path"], *each["related"]))
            return Fault.from_dict(row.get("fault") or next(own, stored["faults"][-1]))

        return cls(
            pairs=tuple(
                SurveyedPair(pair(row), row["size"][0], row["size"][1], dict(row["class_pixels"]))
                for row in stored["pairs"]
            ),
            rejected={pair(row): error(row) for row in stored["rejected"]},
            excluded=stored["excluded"],
            scheme=LabelScheme.from_dict(stored["scheme"]),
            image_format=ImageFormat(**stored["image_format"]),
            mean=tuple(stored["mean"]),
            std=tuple(stored["std"]),
            held_out=stored["held_out"],
            faults=tuple(map(Fault.from_dict, stored["faults"])),
            lines=tuple(stored["lines"]),
        )


def survey_corpus(
    corpus: Corpus,
    *,
    labels: LabelOptions = DEFAULT_LABELS,
    limits: ReadLimits = DEFAULT_LIMITS,
    exclude: Exclusions | None = None,
    validation: bool = True,
    scheme: LabelScheme | None = None,
    image_format: ImageFormat | None = None,
    jobs: int | None = None,
    progress: Progress | None = None,
) -> Survey:
    """Reads every mask and a sample of the images, in worker processes.

    Args:
        corpus: What `discover` found.
        labels: The user's word on the classes.
        limits: The most that one file may cost.
        exclude: The pairs to reject unread, with the errors that an audit found.
        validation: Whether to hold out a fifth of the pairs if there is no validation split.
        scheme: A trained model's scheme, to use instead of inferring one.
        image_format: A trained model's bands and depth, likewise.
        jobs: The number of processes. By default, one for each core.
        progress: Is told how many pairs are done, and of how many.

    Raises:
        UsageError: No pair is usable.
    """
    if corpus.unlabelled:
        raise UsageError(f"No masks were found in {corpus.root}. Pass --images DIR --masks DIR.")

    def excluded_among(pairs: Iterable[Pair]) -> dict[Pair, Fault]:
        return {p: fault for p in pairs if exclude and (fault := exclude.fault_of(p, corpus.root))}

    excluded = excluded_among(corpus.pairs)
    kept = tuple(pair for pair in corpus.pairs if pair not in excluded)
    by_lot = sorted(kept, key=lambda pair: lot(pair.name))
    training = [pair for pair in by_lot if pair.split == "train"] or by_lot
    # The lowest lots are held out first, and the highest stay in training.
    sampled = {*training[-_SAMPLED_IMAGES:], *training[:_CHECKED_FOR_VALIDATION]}
    sampled.update([pair for pair in by_lot if pair.split == "val"][:_CHECKED_FOR_VALIDATION])
    result = scan_corpus(
        dataclasses.replace(corpus, pairs=kept),
        labels=labels,
        limits=limits,
        jobs=jobs,
        progress=progress,
        wants_image=sampled.__contains__,
        scheme=scheme,
        image_format=image_format,
        mask_bytes=_KEPT_MASK_BYTES,
    )
    excluded |= excluded_among(v.pair for v in result.verdicts if v.pair.slice is not None)
    replaced = {fault for v in result.verdicts if v.pair in excluded for fault in v.found.faults}
    faults = (*(fault for fault in result.faults if fault not in replaced), *excluded.values())
    rejected = {each.pair: error for each in result.verdicts if (error := each.error)} | excluded
    usable = [each for each in result.verdicts if each.pair not in rejected]
    if not any(each.found.image for each in usable):
        cause = commonest_cause([fault for fault in faults if fault.severity == "error"])
        raise UsageError(f"There is no usable pair in {corpus.root}.\n{cause}")

    found = [each.pair for each in usable]
    pairs = hold_out(found) if validation else found
    if pairs != found:
        rejected = {by_lot_alone(pair): fault for pair, fault in rejected.items()}
    decoded = [pair for pair, each in zip(pairs, usable, strict=True) if each.found.image]
    decoded = [pair for pair in decoded if pair.split == "train"] or decoded
    sample = decoded[:: 1 + len(decoded) // (2 * _SAMPLED_IMAGES)]
    mean, std = _statistics(sample, result.image_format, limits, jobs)
    return Survey(
        pairs=tuple(
            SurveyedPair(pair, each.found.size[0], each.found.size[1], each.class_pixels)
            for pair, each in zip(pairs, usable, strict=True)
        ),
        rejected=rejected,
        excluded=len(excluded),
        scheme=result.scheme,
        image_format=result.image_format,
        mean=mean,
        std=std,
        held_out=pairs != found,
        faults=faults,
        lines=(
            *corpus.lines,
            f"Images: {result.image_format}",
            f"Labels: {result.scheme}",
            describe_splits(pairs, held_out=pairs != found),
        ),
        masks={each.pair.mask: each.found.kept for each in usable if each.found.kept},
    )


def describe_splits(pairs: list[Pair], *, held_out: bool) -> str:
    """Returns the line that gives the size of each split."""
    sizes = collections.Counter(pair.split for pair in pairs)
    parts = [f"{sizes[name]:,} {name}" for name in ("train", "val", "test") if name in sizes]
    how = " (val is held out by a hash of the names)" if held_out else ""
    return f"Splits: {', '.join(parts) or 'no usable pair'}{how}"


def _statistics(
    pairs: list[Pair], image_format: ImageFormat, limits: ReadLimits, jobs: int | None
) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """Pools the moments of the images. One with wild values, such as 1e20, is left out."""
    measure = functools.partial(_moments, image_format=image_format, max_pixels=limits.max_pixels)
    # These files have been decoded in a worker, so they are safe, and threads start sooner.
    with concurrent.futures.ThreadPoolExecutor(jobs or cores()) as threads:
        rows = [row for row in threads.map(measure, pairs) if row is not None]
    if not rows:
        raise UsageError(f"Cannot read {pairs[0].image} a second time. Check the disk.")
    counts, means, variances = np.stack(rows, axis=1)
    reach = (np.abs(means) + np.sqrt(variances)).max(axis=1)
    sane = reach <= 1000 * (np.median(reach) or reach.max())
    mean = np.average(means[sane], axis=0, weights=counts[sane])
    spread = variances[sane] + (means[sane] - mean) ** 2
    std = np.sqrt(np.average(spread, axis=0, weights=counts[sane]))
    return tuple(mean.tolist()), tuple(np.where(std > 0, std, 1.0).tolist())


def _moments(pair: Pair, *, image_format: ImageFormat, max_pixels: int) -> np.ndarray | None:
    """Returns the count, mean and variance of each channel, without the nodata pixels."""
    try:
        picture = as_picture(decode_file(pair.image, max_pixels=max_pixels, page=pair.slice))
        check_format(picture.facts, image_format)
    except Refusal:  # It has changed since the scan, and training will say so.
        return None
    values = convert(picture, image_format).reshape(-1, image_format.channels)
    if picture.nodata is not None:
        values = values[~picture.nodata.ravel()]
    some = np.ascontiguousarray(values[:: len(values) // _SAMPLED_PIXELS | 1].T, np.float64)
    return np.stack([np.full(len(some), len(values)), some.mean(axis=1), some.var(axis=1)])
