"""Predicts a mask for every image in a folder."""

from __future__ import annotations

import contextlib
import dataclasses
import os
from collections.abc import Callable
from pathlib import Path

import numpy as np

from tfrobust.corpus import (
    ImageFormat,
    LabelScheme,
    PathLike,
    ReadLimits,
    list_images,
    read_image,
    write_mask,
)
from tfrobust.faults import Fault, FaultError, FaultLog, UsageError
from tfrobust.serving.predictor import Predictor, most_likely, softmax
from tfrobust.storage import atomic_path, cannot_write, local_copy, original_path, working_folder

_FAULTS = "faults.jsonl"
_MARKER = ".tfrobust-predictions"
_SUFFIXES = (".png", ".tif", ".npy")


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
    limits: ReadLimits | None = None,
    progress: Callable[[int, int], object] | None = None,
) -> FolderPrediction:
    """Writes a mask for each image, under the same relative stem and at the same size.

    An image that cannot be used is named on standard error and in `faults.jsonl` in `out`, and
    the rest are predicted. No input is ever overwritten.

    Args:
        predictor: What predicts.
        images: An image or a folder of them, at a path or URL.
        out: The folder to write, at a path or URL.
        labels: The values or colours to write. Pixels with no data get the ignored label.
        image_format: What the images are converted to.
        probabilities: Whether each image also gets a `.npy` of float32 (height, width, classes).
        limits: The most that one file may cost.
        progress: Called after each image, with the number done and the number in all.
    """
    source, log, written = local_copy(images), FaultLog(), []
    if not os.path.lexists(source):
        raise UsageError(f"There is no file or folder {images}. Check the path.")
    with working_folder(out) as working:
        folder = working.path
        plan = _plan(source, folder)
        for done, (stem, path) in enumerate(plan.items(), 1):
            try:
                lone = read_image(path, image_format, limits or ReadLimits())
                faults, nodata = list(lone.warnings), lone.nodata
                scores = Path(f"{folder / stem}.npy") if probabilities else None
                classes = _classes(predictor, lone.image, labels, scores)
                del lone  # A large image and its encoded mask need not be in memory together.
                if nodata is not None:
                    classes[nodata] = labels.ignore_index
                mask = write_mask(folder / stem, classes, labels, like=path)
                written.append(os.path.join(out, mask.relative_to(folder)))
            except FaultError as error:
                faults = [error.fault]
            except OSError as error:
                raise UsageError(cannot_write(folder / stem, error)) from error
            for fault in faults:
                log.record(dataclasses.replace(fault, path=original_path(path)))
            if progress is not None:
                progress(done, len(plan))
        if len(log):
            stored = FaultLog(folder / _FAULTS, echo=False)
            for fault in log:
                stored.record(fault)
    return FolderPrediction(tuple(written), tuple(log))


def _plan(source: Path, out: Path) -> dict[str, str]:
    """Creates `out`, and returns each image by a stem of its own that overwrites no input."""
    found = list_images(source)
    is_inside = source.is_dir() and out.resolve().is_relative_to(source.resolve())
    if is_inside and (out / _MARKER).exists() and out.resolve() != source.resolve():
        found = [each for each in found if not _is_within(each[1], out)]
    inputs = {os.path.realpath(path).casefold(): path for _, path in found}
    inputs |= {_entry(Path(path)): path for _, path in found}
    plan: dict[str, str] = {}
    for stem, path in found:
        while stem in plan:
            stem += Path(path).suffix or "_"
        plan[stem] = path
        targets = [Path(f"{out / stem}{suffix}") for suffix in _SUFFIXES]
        clashes = any(target.exists() and _entry(target) in inputs for target in targets)
        if clashes or (is_inside and _is_within(path, out)):
            raise UsageError(
                f"The masks would overwrite or mix with the images in {out}. "
                "Choose another folder for --out."
            )
    try:
        out.mkdir(parents=True, exist_ok=True)
        if is_inside:
            (out / _MARKER).touch()  # So that the next call does not take these masks for images.
    except OSError as error:
        raise UsageError(cannot_write(out, error)) from error
    return plan


def _entry(path: Path) -> str:
    """Names a folder's entry in one way, on file systems that ignore case too."""
    return os.path.join(os.path.realpath(path.parent), path.name).casefold()


def _is_within(path: str, folder: Path) -> bool:
    return Path(path).parent.resolve().is_relative_to(folder.resolve())


def _classes(
    predictor: Predictor, image: np.ndarray, labels: LabelScheme, scores: Path | None
) -> np.ndarray:
    """Returns the class of each pixel, and streams the probabilities to `scores`."""
    classes = np.empty(image.shape[:2], labels.dtype)
    shape = (image.shape[0], image.shape[1], max(labels.num_classes, 2))
    with contextlib.ExitStack() as stack:
        scratch = None if scores is None else stack.enter_context(atomic_path(scores))
        if scratch is not None:
            header = {"descr": "<f4", "fortran_order": False, "shape": shape}
            file = stack.enter_context(scratch.open("wb"))
            np.lib.format.write_array_header_1_0(file, header)
            start = file.tell()
        for rows, columns, logits in predictor.logits(image):
            if logits.shape[-1] != shape[-1]:
                raise UsageError(
                    f"The model gives {logits.shape[-1]} logits for each pixel, and there are "
                    f"{labels.num_classes} classes. Use the labels that it was trained with."
                )
            classes[rows, columns] = most_likely(logits)
            if scratch is not None:
                for row, values in enumerate(softmax(logits).astype("<f4"), rows.start):
                    file.seek(start + (row * shape[1] + columns.start) * values[0].nbytes)
                    file.write(values.tobytes())
    return classes
