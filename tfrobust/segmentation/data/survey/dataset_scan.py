"""Inspects a data set in worker processes, decides its scheme, and judges every pair."""

from __future__ import annotations

import dataclasses
import os
import re
from collections.abc import Callable

from tfrobust.faults import Fault, UsageError, remedy_for
from tfrobust.segmentation.data.alignment import check_sizes
from tfrobust.segmentation.data.errors import BadFileError
from tfrobust.segmentation.data.files import relative
from tfrobust.segmentation.data.geometry import Size
from tfrobust.segmentation.data.images.conversion import ImageFormat, check_format, majority_format
from tfrobust.segmentation.data.images.volume_scaling import differ_widely
from tfrobust.segmentation.data.labels.bands import band_classes
from tfrobust.segmentation.data.labels.class_list import ClassList, read_class_list
from tfrobust.segmentation.data.labels.drawn import drawn_scheme
from tfrobust.segmentation.data.labels.infer_scheme import Inference, infer_scheme
from tfrobust.segmentation.data.labels.objects import NumberedMasksError, tells_objects_apart
from tfrobust.segmentation.data.labels.scheme import LabelScheme
from tfrobust.segmentation.data.labels.to_classes import is_background, read_summary
from tfrobust.segmentation.data.layouts.class_files import agreed_classes
from tfrobust.segmentation.data.layouts.data_folders import some_of
from tfrobust.segmentation.data.options import LabelOptions, ReadLimits
from tfrobust.segmentation.data.pairs import Block, DatasetFiles, Pair
from tfrobust.segmentation.data.reader import all_labels_on_nodata, as_warnings, fault_of
from tfrobust.segmentation.data.survey import dataset_warnings
from tfrobust.segmentation.data.survey.pair_scan import PairReport, ScanRequest
from tfrobust.segmentation.data.survey.pair_scanner import PairScanner, ProgressCallback
from tfrobust.segmentation.data.survey.task_hints import BetterTask, better_task
from tfrobust.segmentation.data.survey.volumes import usual_axes

_INSTANCES = re.compile(r"instance|segmentationobject", re.IGNORECASE)
_LEAST_SCENE, _LEAST_BLOCK, _MOST_BLOCKS_ACROSS = 512, 170, 6


@dataclasses.dataclass(frozen=True)
class DatasetScan:
    """The verdicts on a data set. `faults` has every finding, those of the pairing included."""

    verdicts: list[PairReport]
    scheme: LabelScheme
    image_format: ImageFormat
    faults: list[Fault]
    choices: list[str]
    better_task: BetterTask | None
    inspector: PairScanner

    @property
    def lines(self) -> list[str]:
        """How the images and the masks are read, in words."""
        choices = [f"Chosen: {each}" for each in self.choices]
        return [f"Images: {self.image_format}", f"Labels: {self.scheme}", *choices]


def scan_dataset(
    dataset_files: DatasetFiles,
    *,
    labels: LabelOptions,
    limits: ReadLimits,
    jobs: int | None = None,
    progress: ProgressCallback | None = None,
    wants_image: Callable[[Pair], bool] = lambda pair: True,
    scheme: LabelScheme | None = None,
    image_format: ImageFormat | None = None,
    mask_bytes: int = 0,
    cuts_scene: bool = False,
) -> DatasetScan:
    """Decodes every mask, and the images that `wants_image` picks, and judges the pairs.

    A `scheme` or an `image_format` that is given replaces the one that the files would show.
    A decoded mask is kept if it fits in an equal share of `mask_bytes`. With `cuts_scene`, a data
    set of one large image becomes blocks of it, so that some can be held out.
    """
    declared = _declared(dataset_files, labels) if scheme is None else None
    pairs = [*dataset_files.pairs, *(Pair(path, path, "") for path in dataset_files.unlabelled)]
    share = mask_bytes // max(len(pairs), 1)
    requests = [ScanRequest(pair, limits.max_pixels, wants_image(pair), share) for pair in pairs]
    inspector = PairScanner(limits, jobs, progress)
    verdicts = inspector.verdicts(requests)
    wholes = [each for each in verdicts if each.found.volume]
    axes = (
        image_format.axes
        if image_format
        else usual_axes(filter(None, (v.found.volume for v in wholes)))
    )
    warnings = dataset_warnings.judge_places(wholes)
    parts = {each.pair: _parts_of(each, axes) for each in verdicts}
    if cuts_scene and len(scenes := [each for each in verdicts if each.pair.split != "test"]) == 1:
        parts[scenes[0].pair] = parts[scenes[0].pair] or _blocks_of(scenes[0])
    if any(parts.values()):
        verdicts = [each for each in verdicts if not parts[each.pair]]
        verdicts += inspector.verdicts(
            [ScanRequest(part, limits.max_pixels) for own in parts.values() for part in own]
        )
        verdicts.sort(key=lambda each: (each.pair.name, each.pair.image, each.pair.slice or 0))
    _refuse_unsupported(verdicts)

    if image_format is None:
        image_format = dataclasses.replace(_image_format(verdicts), axes=axes)
    found = Inference(scheme) if scheme else _infer(dataset_files, verdicts, labels, declared)
    found.choices += _changes([own[0] for own in parts.values() if own], axes)
    scale, of_scale = dataset_warnings.mask_scale(verdicts)
    found.scheme = dataclasses.replace(found.scheme, mask_scale=scale)
    found.warnings += warnings + of_scale
    masks = [each.found.mask for each in verdicts if each.found.mask is not None]
    for verdict in verdicts:
        _judge(verdict, found.scheme, image_format)
    if scheme is None and declared is None and not found.scheme.keys:
        dataset_warnings.warn_of_rare_labels(
            [each for each in verdicts if each.class_pixels], found.scheme
        )
    faults = [*dataset_files.faults, *inspector.warnings, *found.warnings]
    faults += [
        *dataset_warnings.class_overlap(verdicts, found.scheme),
        *dataset_warnings.empty_volumes(verdicts, found.scheme),
    ]
    faults += [fault for each in verdicts for fault in each.found.faults]
    return DatasetScan(
        verdicts,
        found.scheme,
        image_format,
        _one_for_each_decoder(faults),
        found.choices,
        better_task(verdicts, masks, found.scheme),
        inspector,
    )


def _parts_of(whole: PairReport, axes: str) -> list[Pair]:
    """Returns the slices of two stacks that match."""
    if not whole.usable:
        return []
    if whole.found.volume:
        return whole.found.volume.slices(whole.pair, axes)
    return [dataclasses.replace(whole.pair, slice=index) for index in range(whole.found.slices)]


def _blocks_of(scene: PairReport) -> list[Pair]:
    across = min(min(scene.found.size) // _LEAST_BLOCK, _MOST_BLOCKS_ACROSS)
    if min(scene.found.size) < _LEAST_SCENE or not scene.usable:
        return []
    return [
        dataclasses.replace(scene.pair, name=f"{scene.pair.name}#{n:02}", block=Block(n, across))
        for n in range(across**2)
    ]


def _changes(firsts: list[Pair], axes: str) -> list[str]:
    """Says what was turned or cut, given the first part of each pair."""
    lines = []
    if turned := [pair.image for pair in firsts if pair.turns[0]]:
        names = some_of(list(map(os.path.basename, turned)))
        lines.append(
            f"volumes are read along {axes}, so {names} {'are' if turned[1:] else 'is'} turned"
        )
    if masks := [pair.mask for pair in firsts if pair.turns[0] != pair.turns[1] and pair.mask]:
        names = some_of(list(map(os.path.basename, masks)))
        lines.append(f"masks that are stored along other axes are turned to their volumes: {names}")
    for pair in firsts:
        if pair.block:
            lines.append(
                f"the one scene is cut into {pair.block.across**2} blocks, to hold some out"
            )
    return lines


def _declared(dataset_files: DatasetFiles, labels: LabelOptions) -> ClassList | None:
    """Returns the user's class list, or the data set's. Annotations name their own classes."""
    if labels.classes:
        return read_class_list(labels.classes)
    if dataset_files.classes and dataset_files.classes.are_drawn:
        return None
    return agreed_classes(dataset_files.class_lists) or dataset_files.classes


def _image_format(verdicts: list[PairReport]) -> ImageFormat:
    images = [(each.pair, each.found.image) for each in verdicts if each.found.image]
    images = [each for each in images if each[0].split == "train"] or images
    usual = majority_format([facts for _, facts in images])
    if differ_widely(images):
        return ImageFormat(
            channels=usual.channels, dtype="float32", full_scale=1.0, per_volume=True
        )
    return usual


def _infer(
    dataset_files: DatasetFiles,
    verdicts: list[PairReport],
    labels: LabelOptions,
    declared: ClassList | None,
) -> Inference:
    """Decides the scheme, and the task if the user has not."""
    try:
        found = _infer_classes(dataset_files, verdicts, labels, declared)
    except NumberedMasksError as error:
        if labels.task is not None:
            raise
        labels = dataclasses.replace(labels, task="objects")
        found = _infer_classes(dataset_files, verdicts, labels, declared)
        choice = f"--task objects, since {error.sign}. --binary makes them one foreground instead"
        found.choices = [choice]
    found.scheme = dataclasses.replace(found.scheme, task=labels.task or "semantic")
    if (
        found.scheme.task != "semantic"
        and found.scheme.labels
        and not is_background(0, found.scheme)
    ):
        raise UsageError(
            f"--task {labels.task} needs masks with a background, and the first class is "
            f"{found.scheme.names[0]}. List the background first in --classes."
        )
    return found


def _infer_classes(
    dataset_files: DatasetFiles,
    verdicts: list[PairReport],
    labels: LabelOptions,
    declared: ClassList | None,
) -> Inference:
    if dataset_files.classes and dataset_files.classes.are_drawn:
        return Inference(drawn_scheme(dataset_files.classes, labels, declared))
    masks = [each.found.mask for each in verdicts if each.found.mask is not None]
    if bands := band_classes(masks, dataset_files.root):
        scheme = drawn_scheme(bands[0], labels, declared, first_is_background=bands[1])
        choice = "each band of a mask is a class" + ", and the first the background" * bands[1]
        return Inference(scheme, choices=[choice])
    found = infer_scheme(masks, labels, declared)
    if declared is not None or labels.task == "objects":
        return found
    if found.scheme.num_classes > 2 and verdicts:
        pair = verdicts[0].pair
        image, mask = (relative(path, dataset_files.root) for path in (pair.image, pair.mask))
        if _INSTANCES.search(mask) and not _INSTANCES.search(image):
            raise NumberedMasksError(f"the name {mask} says so")
    if tells_objects_apart(masks, found.scheme):
        message = (
            f"the values 1 to {found.scheme.labels[-1]} look as if they only tell touching objects "
            "apart. If so, pass --task objects, or --binary"
        )
        found.warnings.append(
            dataset_warnings.warning("object_numbers", verdicts[0].pair.mask, message)
        )
    return found


def _judge(verdict: PairReport, scheme: LabelScheme, image_format: ImageFormat) -> None:
    pair, found = verdict.pair, verdict.found
    if found.image is not None:
        try:
            notes = check_format(found.image, image_format)
            found.faults += tuple(as_warnings(pair, pair.image, notes))
        except BadFileError as bad_file:
            found.faults += (fault_of(pair, pair.image, bad_file),)
    if found.mask is not None:
        try:
            size = (found.image.height, found.image.width) if found.image else None
            if size and verdict.usable:
                check_sizes(pair, size, found.size, scheme)
            reading = read_summary(found.mask, scheme)
            measured = None if reading.thresholded else found.measured
            if measured is not None and {reading.indices[i] for i in measured} <= {
                scheme.ignore_index
            }:
                raise all_labels_on_nodata()
            found.faults += tuple(as_warnings(pair, pair.mask, reading.warnings))
            verdict.class_pixels = reading.class_pixels
            for name, count in (found.hidden or {}).items() if scheme.task == "multilabel" else ():
                if (index := scheme.index_of_name.get(name, scheme.ignore_index)) < len(
                    scheme.names
                ):
                    verdict.class_pixels[index] = verdict.class_pixels.get(index, 0) + count
            if scheme.mask_scale:
                _rescale(verdict, size, scheme.mask_scale)
        except BadFileError as bad_file:
            found.faults += (fault_of(pair, pair.mask, bad_file),)
        found.mask = None  # Its memory serves the next verdict.


def _rescale(verdict: PairReport, size: Size | None, scale: float) -> None:
    """Counts the mask at the size of its image, which is taken to be the usual if it is unread."""
    height, width = verdict.found.size
    verdict.found.size = size = size or (round(height * scale), round(width * scale))
    factor = size[0] * size[1] / (height * width)
    verdict.class_pixels = {k: max(round(n * factor), 1) for k, n in verdict.class_pixels.items()}


def _refuse_unsupported(verdicts: list[PairReport]) -> None:
    """Stops once, instead of at every file, where most of the data set cannot be read."""
    faults = [(each.pair, fault) for each in verdicts for fault in each.found.faults]
    banded = [f for pair, f in faults if f.code == "channel_mismatch" and f.path == pair.mask]
    if len(banded) * 2 > len(verdicts):
        raise UsageError(
            f"{banded[0].path}: {banded[0].message}. Save each mask as one band of class values, "
            "or with a band of 0 and 255 for each class."
        )
    mixed = [f for _, f in faults if f.code == "label_out_of_range" and f.severity == "error"]
    if len(mixed) * 2 > len(verdicts):  # Before any scheme, only a mask of one class is refused so.
        raise UsageError(
            f"{mixed[0].path}: {mixed[0].message}. Check --regions, or choose one kind of mask "
            "with --mask-suffix or --masks."
        )
    lacking = [fault for _, fault in faults if fault.code == "missing_decoder"]
    decoded = sum(each.found.image is not None for each in verdicts)
    if len(lacking) > decoded:
        raise UsageError(f"{lacking[0].path}: {lacking[0].message}. {remedy_for(lacking[0].code)}")


def _one_for_each_decoder(faults: list[Fault]) -> list[Fault]:
    """Folds the files that want the same missing decoder into one finding, which lists them."""
    rest = [fault for fault in faults if fault.code != "missing_decoder"]
    lacking: dict[str, list[Fault]] = {}
    for fault in faults:
        if fault.code == "missing_decoder":
            lacking.setdefault(fault.message, []).append(fault)
    for first, *others in lacking.values():
        related = tuple(fault.path for fault in others if fault.path)
        rest.append(dataclasses.replace(first, related=related or first.related))
    return rest
