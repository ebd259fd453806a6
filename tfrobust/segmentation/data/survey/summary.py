"""What training must know before its first step: the scheme, the pairs and the statistics."""

from __future__ import annotations

import concurrent.futures
import dataclasses
import functools
import itertools
import os
import time
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from tfrobust.core.storage.outage import Outages
from tfrobust.faults import Fault, UsageError, commonest_cause, with_paths
from tfrobust.segmentation.data.files import relative
from tfrobust.segmentation.data.geometry import Turn
from tfrobust.segmentation.data.images.conversion import ImageFormat
from tfrobust.segmentation.data.images.volume_scaling import moments_of, pooled
from tfrobust.segmentation.data.labels.scheme import LabelScheme
from tfrobust.segmentation.data.layouts.folder_names import Split
from tfrobust.segmentation.data.options import (
    DEFAULT_LABELS,
    DEFAULT_LIMITS,
    LabelOptions,
    ReadLimits,
)
from tfrobust.segmentation.data.pairs import Block, DatasetFiles, Pair
from tfrobust.segmentation.data.reader import KeptMask
from tfrobust.segmentation.data.splits.holdout import (
    DEFAULT_SPLITS,
    SplitAssignment,
    SplitOptions,
    describe_splits,
    divide,
    name_hash,
)
from tfrobust.segmentation.data.survey.dataset_scan import scan_dataset
from tfrobust.segmentation.data.survey.digests import digests_of
from tfrobust.segmentation.data.survey.exclusions import Exclusions
from tfrobust.segmentation.data.survey.pair_scanner import ProgressCallback
from tfrobust.segmentation.data.survey.task_hints import BetterTask
from tfrobust.segmentation.data.survey.workers import cores
from tfrobust.segmentation.data.versions import VERSION, check_version

_SAMPLED_IMAGES = 128
_CHECKED_FOR_VALIDATION = 16
_KEPT_MASK_BYTES = 2**25


@dataclasses.dataclass(frozen=True, slots=True)
class SurveyedPair:
    """A pair in which no error was found, with its size and the pixels of each class it holds.

    A slice also has the `spacing` of its stack.
    """

    pair: Pair
    height: int
    width: int
    class_pixels: dict[int, int]
    spacing: tuple[float, ...] = ()


@dataclasses.dataclass(frozen=True, kw_only=True)
class DatasetSummary:
    """A data set, ready to train on. Most images are still unread, and may yet fail.

    Attributes:
        pairs: The pairs with no error so far. Stacks have become slices.
        rejected: Each pair that has an error, in the split that it would have had, with that error.
        excluded: How many of those `exclude` left out. They come last.
        scheme: How masks are read.
        image_format: How images are read.
        mean: The mean of each channel of the training images, in their own units.
        std: The standard deviation of each channel, never 0.
        held_out: Whether the validation split was made by a hash of the names.
        faults: The errors and warnings so far, those of the pairing included.
        lines: The layout, pairing rule, scheme and splits, in words.
        better_task: The task that would keep what this one loses of the labels, if any.
        rejected_classes: The classes in the masks of the rejected pairs, where those were read.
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
    better_task: BetterTask | None = None
    rejected_classes: dict[Pair, tuple[int, ...]] = dataclasses.field(default_factory=dict)
    masks: dict[str, KeptMask] = dataclasses.field(default_factory=dict, compare=False, repr=False)

    def split(self, name: Split) -> list[SurveyedPair]:
        """Returns the pairs of one split."""
        return [each for each in self.pairs if each.pair.split == name]

    def to_dict(self, dataset_files: DatasetFiles | None = None) -> dict[str, Any]:
        """Returns the survey as JSON values. Paths are as seen from the root of `dataset_files`."""

        def shown(path: str) -> str:
            return path if dataset_files is None else relative(path, dataset_files.root)

        def row(pair: Pair) -> dict[str, Any]:
            files = {"image": shown(pair.image), "mask": shown(pair.mask)}
            parts = {"turns": pair.turns} if any(pair.turns) else {}
            place = {"split": pair.split, "slice": pair.slice, **parts}
            return {"name": pair.name, **files, **place} | (
                {"block": pair.block} if pair.block else {}
            )

        return {
            "version": VERSION,
            "pairs": [
                {
                    **row(each.pair),
                    "size": [each.height, each.width],
                    "class_pixels": [list(item) for item in each.class_pixels.items()],
                    **({"spacing": list(each.spacing)} if each.spacing else {}),
                }
                for each in self.pairs
            ],
            "rejected": [
                {
                    **row(pair),
                    "fault": with_paths(fault, shown).to_dict(),
                    "classes": list(self.rejected_classes.get(pair, ())),
                }
                for pair, fault in self.rejected.items()
            ],
            "excluded": self.excluded,
            "scheme": self.scheme.to_dict(),
            "image_format": dataclasses.asdict(self.image_format),
            "mean": list(self.mean),
            "std": list(self.std),
            "held_out": self.held_out,
            "faults": [with_paths(fault, shown).to_dict() for fault in self.faults],
            "lines": list(self.lines),
            "better_task": self.better_task and list(self.better_task),
        }

    @classmethod
    def from_dict(
        cls, stored: Mapping[str, Any], dataset_files: DatasetFiles | None = None
    ) -> DatasetSummary:
        """Reads what `to_dict` returned, and takes the annotations from `dataset_files`."""
        check_version(stored, "survey")
        known = (
            {(each.name, each.image): each for each in dataset_files.pairs} if dataset_files else {}
        )

        def full(path: str) -> str:
            return (
                path
                if dataset_files is None
                else os.path.normpath(os.path.join(dataset_files.root, path))
            )

        def pair(row: Mapping[str, Any]) -> Pair:
            name, image = row["name"], full(row["image"])
            block = Block(*row["block"]) if "block" in row else None
            whole = name.rpartition("#")[0] if block else name
            of_image, of_mask = (each and Turn(*each) for each in row.get("turns", (None, None)))
            return dataclasses.replace(
                known.get((whole, image)) or Pair(name, image, full(row["mask"])),
                name=name,
                split=row["split"],
                slice=row["slice"],
                turns=(of_image, of_mask),
                block=block,
            )

        def error(row: Mapping[str, Any]) -> Fault:  # The first release stored none in the row.
            errors = (each for each in stored["faults"] if each["severity"] == "error")
            own = (each for each in errors if row["image"] in (each["path"], *each["related"]))
            return with_paths(
                Fault.from_dict(row.get("fault") or next(own, stored["faults"][-1])), full
            )

        return cls(
            pairs=tuple(
                SurveyedPair(
                    pair(row),
                    row["size"][0],
                    row["size"][1],
                    dict(row["class_pixels"]),
                    tuple(row.get("spacing", ())),
                )
                for row in stored["pairs"]
            ),
            rejected={pair(row): error(row) for row in stored["rejected"]},
            rejected_classes={
                pair(r): tuple(r["classes"]) for r in stored["rejected"] if r.get("classes")
            },
            excluded=stored["excluded"],
            scheme=LabelScheme.from_dict(stored["scheme"]),
            image_format=ImageFormat(**stored["image_format"]),
            mean=tuple(stored["mean"]),
            std=tuple(stored["std"]),
            held_out=stored["held_out"],
            faults=tuple(with_paths(Fault.from_dict(each), full) for each in stored["faults"]),
            lines=tuple(stored["lines"]),
            better_task=BetterTask(*hint) if (hint := stored.get("better_task")) else None,
        )


def survey_dataset(
    dataset_files: DatasetFiles,
    *,
    labels: LabelOptions = DEFAULT_LABELS,
    limits: ReadLimits = DEFAULT_LIMITS,
    exclude: Exclusions | None = None,
    validation: bool = True,
    cuts_scene: bool = True,
    split_options: SplitOptions = DEFAULT_SPLITS,
    scheme: LabelScheme | None = None,
    image_format: ImageFormat | None = None,
    jobs: int | None = None,
    progress: ProgressCallback | None = None,
) -> DatasetSummary:
    """Reads every mask and a sample of the images, in worker processes.

    Where a validation split has to be made, every image is read, to find the copies.

    Args:
        dataset_files: What `discover` found.
        labels: The user's word on the classes.
        limits: The most that one file may cost.
        exclude: The pairs to reject unread, with the errors that an audit found.
        validation: Whether to hold out a fifth of the pairs if there is no validation split.
        cuts_scene: Whether a data set of one large scene is cut into blocks for that.
        split_options: Another share, groups, or a fold.
        scheme: A trained model's scheme, to use instead of inferring one.
        image_format: A trained model's bands and depth, likewise.
        jobs: The number of processes. By default, one for each core.
        progress: Is told how many pairs are done, and of how many.

    Raises:
        UsageError: No pair is usable.
    """
    if dataset_files.unlabelled:
        raise UsageError(
            f"No masks were found in {dataset_files.root}. Pass --images DIR --masks DIR."
        )

    def excluded_among(pairs: Iterable[Pair]) -> dict[Pair, Fault]:
        return {
            p: fault
            for p in pairs
            if exclude and (fault := exclude.fault_of(p, dataset_files.root))
        }

    excluded = excluded_among(dataset_files.pairs)
    kept = tuple(pair for pair in dataset_files.pairs if pair not in excluded)
    by_lot = sorted(kept, key=lambda pair: name_hash(pair.name))
    training = [pair for pair in by_lot if pair.split == "train"] or by_lot
    # The lowest lots are held out first, and the highest stay in training.
    sampled = {*training[-_SAMPLED_IMAGES:], *training[:_CHECKED_FOR_VALIDATION]}
    sampled.update([pair for pair in by_lot if pair.split == "val"][:_CHECKED_FOR_VALIDATION])
    result = scan_dataset(
        dataclasses.replace(dataset_files, pairs=kept),
        labels=labels,
        limits=limits,
        jobs=jobs,
        progress=progress,
        wants_image=sampled.__contains__,
        scheme=scheme,
        image_format=image_format,
        mask_bytes=_KEPT_MASK_BYTES,
        cuts_scene=validation and cuts_scene,
    )
    excluded |= excluded_among(v.pair for v in result.verdicts if v.pair.id.item is not None)
    replaced = {fault for v in result.verdicts if v.pair in excluded for fault in v.found.faults}
    faults = (*(fault for fault in result.faults if fault not in replaced), *excluded.values())
    rejected = {
        v.pair: e for v in result.verdicts if v.pair not in excluded and (e := v.error)
    } | excluded
    usable = [each for each in result.verdicts if each.pair not in rejected]
    if not any(each.found.image for each in usable):
        cause = commonest_cause([fault for fault in faults if fault.severity == "error"])
        raise UsageError(f"There is no usable pair in {dataset_files.root}.\n{cause}")

    found = [each.pair for each in usable]
    division = SplitAssignment(found, list(rejected))
    if validation:
        digests = functools.partial(digests_of, usable, result.inspector, limits.max_pixels)
        division = divide(found, list(rejected), split_options, digests)
    pairs, held_out = division.usable, bool(division.how)
    decoded = [pair for pair, each in zip(pairs, usable, strict=True) if each.found.image]
    decoded = [pair for pair in decoded if pair.split == "train"] or decoded
    sample = decoded[:: 1 + len(decoded) // (2 * _SAMPLED_IMAGES)]
    mean, std = _statistics(sample, result.image_format, limits, jobs, result.inspector.outages)
    held = {each.pair.id: tuple(each.class_pixels) for each in result.verdicts if not each.usable}
    return DatasetSummary(
        pairs=tuple(
            SurveyedPair(
                pair, each.found.size[0], each.found.size[1], each.class_pixels, each.found.spacing
            )
            for pair, each in zip(pairs, usable, strict=True)
        ),
        rejected=dict(zip(division.unusable, rejected.values(), strict=True)),
        excluded=len(excluded),
        scheme=result.scheme,
        image_format=result.image_format,
        mean=mean,
        std=std,
        held_out=held_out,
        faults=tuple(dict.fromkeys((*faults, *division.faults, *result.inspector.warnings))),
        lines=(
            *dataset_files.lines,
            *result.lines,
            *division.lines,
            describe_splits(pairs, division.how),
        ),
        better_task=result.better_task,
        rejected_classes={pair: held[pair.id] for pair in division.unusable if held.get(pair.id)},
        masks={each.pair.mask: each.found.kept for each in usable if each.found.kept},
    )


def _statistics(
    pairs: list[Pair],
    image_format: ImageFormat,
    limits: ReadLimits,
    jobs: int | None,
    outages: Outages,
) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """Returns the mean and the deviation of each channel."""
    if image_format.per_volume:
        return (0.0,) * image_format.channels, (1.0,) * image_format.channels

    def measure(pair: Pair) -> list[np.ndarray]:
        while True:
            began = time.monotonic()
            if (row := moments_of([pair], image_format, limits.max_pixels)) or not outages.wait(
                began
            ):
                return row

    # These files have been decoded in a worker, so they are safe, and threads start sooner.
    with concurrent.futures.ThreadPoolExecutor(jobs or cores()) as threads:
        try:
            rows = list(itertools.chain.from_iterable(threads.map(measure, pairs)))
        finally:
            outages.close()
    if not rows:
        raise UsageError(f"Cannot read {pairs[0].image} a second time. Check the disk.")
    mean, std = pooled(rows)
    return tuple(mean.tolist()), tuple(std.tolist())
