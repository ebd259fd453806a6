"""Predicts a mask for every image in a folder."""

from __future__ import annotations

import dataclasses
import functools
import os
from collections.abc import Callable, Iterable
from pathlib import Path

from tfrobust.core.storage import (
    cannot_write,
    explaining_full_disk,
    local_copy,
    original_path,
    working_folder,
    write_bytes,
)
from tfrobust.core.storage.excluded import Excluded
from tfrobust.core.storage.outage import Outages
from tfrobust.faults import (
    Accountant,
    Fault,
    FaultError,
    FaultLog,
    FaultPolicy,
    UsageError,
    counted,
    say,
)
from tfrobust.segmentation.data import (
    DatasetFiles,
    ImageFormat,
    LabelScheme,
    Pair,
    PathLike,
    ReadLimits,
    exclusions_of,
    list_images,
)
from tfrobust.segmentation.data.layouts.unlabelled import as_cases, without_masks
from tfrobust.segmentation.predict.file_predictor import Extras, FilePredictor
from tfrobust.segmentation.predict.predictor import Predictor
from tfrobust.segmentation.predict.writers import objects, overlays
from tfrobust.segmentation.predict.writers.class_masks import folder_names
from tfrobust.segmentation.predict.writers.polygons import require_libraries
from tfrobust.segmentation.tasks import Task, task_of

_FAULTS = "faults.jsonl"
_MARKER = ".tfrobust-predictions"
_OVERLAY = overlays.SUFFIX
_SUFFIXES: tuple[str, ...] = (
    ".png",
    ".tif",
    ".npy",
    ".nii",
    ".nii.gz",
    ".nrrd",
    ".mha",
    ".probabilities.tif",
)
_SUFFIXES += (f"{_OVERLAY}.png", f"{_OVERLAY}.tif")


@dataclasses.dataclass(frozen=True)
class FolderPrediction:
    """What `predict_folder` did.

    Attributes:
        written: The path or URL of each mask.
        faults: An `error` for each image that got no mask, and the warnings about the others.
    """

    written: tuple[str, ...]
    faults: tuple[Fault, ...]

    @property
    def failed(self) -> int:
        """How many images got no mask."""
        return sum(fault.severity == "error" for fault in self.faults)


def predict_folder(
    predictor: Predictor,
    images: PathLike,
    out: PathLike,
    *,
    labels: LabelScheme,
    image_format: ImageFormat,
    probabilities: bool = False,
    overlay: bool = False,
    polygons: bool = False,
    min_area: float = 0.0,
    exclude: Excluded = None,
    limits: ReadLimits | None = None,
    progress: Callable[[int, int], object] | None = None,
) -> FolderPrediction:
    """Writes a mask for each image, under the same relative stem and at the same size.

    An image that cannot be used is named on standard error and in `faults.jsonl` in `out`, and
    the rest are predicted. Storage that goes away is waited for. No input is ever overwritten.
    A volume gets a volume with its geometry.

    Args:
        predictor: What predicts.
        images: An image or a folder of them, at a path or URL. If the folder is a data set, its
            masks are passed over.
        out: The folder to write, at a path or URL.
        labels: The values or colours to write. Pixels with no data get the ignored label.
        image_format: What the images are converted to.
        probabilities: Whether each image also gets a `.npy` of float32 (height, width, classes).
        overlay: Whether each image also gets an `.overlay.png`, with its prediction drawn on it.
        polygons: Whether each image also gets a `.geojson` of its regions.
        min_area: Smaller regions are dropped. It is in the image's units, or else in pixels.
        exclude: A fault log, an audit, the file of either, or paths: the images to pass over.
        limits: The most that one file may cost.
        progress: Called after each image, with the number done and the number in all.
    """
    if not min_area >= 0:
        raise UsageError(f"--min-area is {min_area}. Give 0 or more.")
    if polygons:
        require_libraries()
    extras = Extras(
        probabilities=probabilities, overlay=overlay, polygons=polygons, min_area=min_area
    )
    source, log, written, task = local_copy(images), FaultLog(), [], task_of(labels)
    if not os.path.lexists(source):
        raise UsageError(f"There is no file or folder {images}. Check the path.")
    with working_folder(out) as working:
        folder = working.path
        plan, incomplete = _plan(source, folder, image_format, task, polygons=polygons)
        root = os.path.abspath(source if source.is_dir() else source.parent)
        if excluded := exclusions_of(exclude, DatasetFiles(root=root, pairs=tuple(plan.values()))):
            plan = {stem: each for stem, each in plan.items() if not excluded.covers(each, root)}
        limits = limits or ReadLimits()
        outages = Outages(Accountant(FaultPolicy(outage_seconds=limits.outage_seconds), log))
        outages.watch([each.image for each in plan.values()])
        writer = FilePredictor(predictor, task, image_format, limits, log, outages, extras)
        writer.record(*incomplete)
        for done, (stem, image) in enumerate(plan.items(), 1):
            try:
                write = functools.partial(writer.write, image, folder, stem)
                masks = outages.read(write)  # It reads the image for its slices too.
                written += [os.path.join(out, mask.relative_to(folder)) for mask in masks]
            except FaultError as error:
                writer.record(error.fault)
            except OSError as error:
                raise UsageError(cannot_write(folder / stem, error)) from error
            if progress is not None:
                progress(done, len(plan))
        if labels.task == "objects":
            with explaining_full_disk(folder):
                write_bytes(folder / objects.TABLE, objects.objects_table(writer.rows))
        _update_log(folder / _FAULTS, log, plan.values())
    return FolderPrediction(tuple(written), tuple(log))


def _update_log(path: Path, log: FaultLog, tried: Iterable[Pair]) -> None:
    """Replaces what an earlier call logged of the images `tried`, and keeps the rest."""
    kept: list[Fault] = []
    if path.exists():
        files = {original_path(file) for image in tried for file in image.id.files}
        for each in FaultLog(path):
            is_of_training = each.epoch is not None or each.stage == "pair"  # In a run's folder.
            if is_of_training or each.path not in files:
                kept.append(each)
        write_bytes(path, b"")
    if kept or len(log):
        stored = FaultLog(path, echo=False)
        for fault in (*kept, *log):
            stored.record(fault)


def _plan(
    source: Path, out: Path, image_format: ImageFormat, task: Task, *, polygons: bool
) -> tuple[dict[str, Pair], list[Fault]]:
    """Creates `out`, and returns each image by a stem of its own that overwrites no input."""
    found = list_images(source, as_volumes=bool(image_format.axes))
    is_inside = source.is_dir() and out.resolve().is_relative_to(source.resolve())
    if is_inside and (out / _MARKER).exists() and out.resolve() != source.resolve():
        found = [each for each in found if not _is_within(each[1], out)]
    inputs = {os.path.realpath(path).casefold(): path for _, path in found}
    inputs |= {_entry(Path(path)): path for _, path in found}
    plan: dict[str, Pair] = {}
    images = without_masks(source, found)
    cases, incomplete = as_cases(images, image_format)
    for image in cases:
        stem, path = image.name, image.image
        while not plan.keys().isdisjoint({stem, stem + _OVERLAY, stem.removesuffix(_OVERLAY)}):
            stem += Path(path).suffix or "_"
        plan[stem] = image
    is_divided = task.scheme.task == "multilabel"
    folders = [out, *(out / name for name in folder_names(task.outputs) if is_divided)]
    targets = (Path(f"{top / stem}{end}") for top in folders for stem in plan for end in _SUFFIXES)
    # Polygons that lie in the data set may be its labels.
    outlines = (
        Path(f"{out / stem}.geojson") for stem in plan if polygons and not (out / _MARKER).exists()
    )
    if is_inside and any(map(Path.exists, outlines)):
        raise UsageError(f"The polygons would overwrite those in {out}. Choose another --out.")
    clashes = any(target.exists() and _entry(target) in inputs for target in targets)
    if clashes or (is_inside and any(_is_within(path, out) for _, path in found)):
        raise UsageError(
            f"The masks would overwrite or mix with the images in {out}. "
            "Choose another folder for --out."
        )
    if others := len(found) - len(images):
        say(
            f"Chosen: the images of this data set, and not its {counted(others, 'mask')}. "
            "Name a folder or a file within it to predict on that"
        )
    try:
        out.mkdir(parents=True, exist_ok=True)
        if is_inside:
            (out / _MARKER).touch()  # So that the next call does not take these masks for images.
    except OSError as error:
        raise UsageError(cannot_write(out, error)) from error
    return plan, incomplete


def _entry(path: Path) -> str:
    """Names a folder's entry in one way, on file systems that ignore case too."""
    return os.path.join(os.path.realpath(path.parent), path.name).casefold()


def _is_within(path: str, folder: Path) -> bool:
    return Path(path).parent.resolve().is_relative_to(folder.resolve())
