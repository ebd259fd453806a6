"""Predicts a mask for every image in a folder."""

from __future__ import annotations

import dataclasses
import functools
import os
from collections.abc import Callable
from pathlib import Path

from tfrobust.core.storage import cannot_write, local_copy, working_folder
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
    ImageFormat,
    LabelScheme,
    Pair,
    PathLike,
    ReadLimits,
    list_images,
)
from tfrobust.segmentation.data.layouts.unlabelled import as_cases, without_masks
from tfrobust.segmentation.predict.file_predictor import FilePredictor
from tfrobust.segmentation.predict.predictor import Predictor

_FAULTS = "faults.jsonl"
_MARKER = ".tfrobust-predictions"
_OVERLAY = ".overlay"
_SUFFIXES = (".png", ".tif", ".npy", ".nii", ".nii.gz", f"{_OVERLAY}.png", f"{_OVERLAY}.tif")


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
        limits: The most that one file may cost.
        progress: Called after each image, with the number done and the number in all.
    """
    source, log, written = local_copy(images), FaultLog(), []
    if not os.path.lexists(source):
        raise UsageError(f"There is no file or folder {images}. Check the path.")
    with working_folder(out) as working:
        folder = working.path
        plan, incomplete = _plan(source, folder, image_format)
        limits = limits or ReadLimits()
        outages = Outages(Accountant(FaultPolicy(outage_seconds=limits.outage_seconds), log))
        outages.watch([each.image for each in plan.values()])
        writer = FilePredictor(predictor, labels, image_format, limits, log, outages)
        writer.record(*incomplete)
        for done, (stem, image) in enumerate(plan.items(), 1):
            scores = Path(f"{folder / stem}.npy") if probabilities else None
            drawing = Path(f"{folder / stem}{_OVERLAY}") if overlay else None
            try:
                write = functools.partial(writer.write, image, folder / stem, scores, drawing)
                mask = outages.read(write)  # It reads the image for its size and geometry too.
                written.append(os.path.join(out, mask.relative_to(folder)))
            except FaultError as error:
                writer.record(error.fault)
            except OSError as error:
                raise UsageError(cannot_write(folder / stem, error)) from error
            if progress is not None:
                progress(done, len(plan))
        if len(log):
            stored = FaultLog(folder / _FAULTS, echo=False)
            for fault in log:
                stored.record(fault)
    return FolderPrediction(tuple(written), tuple(log))


def _plan(
    source: Path, out: Path, image_format: ImageFormat
) -> tuple[dict[str, Pair], list[Fault]]:
    """Creates `out`, and returns each image by a stem of its own that overwrites no input."""
    found = list_images(source)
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
    targets = (Path(f"{out / stem}{suffix}") for stem in plan for suffix in _SUFFIXES)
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
