"""Predicts one image or volume, and writes its mask."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from tfrobust.core.storage import atomic_path, original_path
from tfrobust.core.storage.outage import Outages
from tfrobust.faults import Fault, FaultError, FaultLog, UsageError, with_paths
from tfrobust.segmentation.data import ImageFormat, LabelScheme, Pair, ReadLimits, UnlabelledImage
from tfrobust.segmentation.data.images.display import displayable, overlay
from tfrobust.segmentation.data.layouts.unlabelled import slices_in
from tfrobust.segmentation.data.reader import read_unlabelled
from tfrobust.segmentation.predict.predictor import Predictor, most_likely, softmax
from tfrobust.segmentation.predict.writers.masks import write_mask, write_pictures, write_volume

_Store = Callable[[int, slice, slice, np.ndarray], None]
"""Takes the logits of some rows and columns of a slice."""


@dataclasses.dataclass(frozen=True)
class FilePredictor:
    """Writes masks like those that a model was trained on, and names faults in `log`."""

    predictor: Predictor
    labels: LabelScheme
    image_format: ImageFormat
    limits: ReadLimits
    log: FaultLog
    outages: Outages

    def write(self, image: Pair, stem: Path, scores: Path | None, drawing: Path | None) -> Path:
        """Writes the mask, and returns its path.

        Args:
            image: What to predict on.
            stem: The mask's path, without an extension.
            scores: The file for the probabilities, if they are wanted.
            drawing: The stem for the image with its prediction drawn on it, if that is wanted.

        Raises:
            FaultError: Nothing of the image can be used.
        """
        count = slices_in(image.image, self.limits)
        parts = [dataclasses.replace(image, slice=index) for index in range(count)] or [image]
        masks: dict[int, np.ndarray] = {}
        drawn: dict[int, np.ndarray] = {}
        errors: list[Fault] = []
        with contextlib.ExitStack() as stack:
            store = None
            for index, part in enumerate(parts):
                try:
                    read = functools.partial(read_unlabelled, part, self.image_format, self.limits)
                    lone = self.outages.read(read)
                    size = lone.image.shape[:2]
                    if masks and size != next(iter(masks.values())).shape:
                        message = "this page differs in size from the others"
                        raise FaultError(
                            Fault(code="size_mismatch", stage="check", message=message)
                        )
                    if scores is not None and store is None:
                        shape = (count, *size, max(self.labels.num_classes, 2))
                        store = stack.enter_context(_probabilities(scores, shape))
                    masks[index] = self._classes(lone, index, store)
                    if drawing is not None:
                        colours = self.labels.colours
                        drawn[index] = overlay(displayable(lone.image), masks[index], colours)
                    self.record(*lone.warnings)
                    del lone  # A large image and its encoded mask need not be in memory together.
                except FaultError as error:
                    errors.append(error.fault.of(part.id))
            if not masks:
                raise FaultError(errors[0])
        self.record(*errors)
        if drawing is not None:
            black = np.zeros_like(next(iter(drawn.values())))
            pages = [drawn.get(index, black) for index in range(len(parts))]
            write_pictures(drawing, pages, is_stack=bool(count))
        if not count:
            return write_mask(stem, masks[0], self.labels, like=image.image)
        blank = np.full_like(next(iter(masks.values())), self.labels.ignore_index)
        slices = np.stack([masks.get(index, blank) for index in range(count)])
        return write_volume(stem, slices, self.labels, like=image.image)

    def record(self, *faults: Fault) -> None:
        """Logs faults, with URLs in place of the local copies of remote files."""
        for fault in faults:
            self.log.record(with_paths(fault, original_path))

    def _classes(self, lone: UnlabelledImage, index: int, store: _Store | None) -> np.ndarray:
        classes = np.empty(lone.image.shape[:2], self.labels.dtype)
        for rows, columns, logits in self.predictor.logits(lone.image):
            if logits.shape[-1] != max(self.labels.num_classes, 2):
                raise UsageError(
                    f"The model gives {logits.shape[-1]} logits for each pixel, and there are "
                    f"{self.labels.num_classes} classes. Use the labels that it was trained with."
                )
            classes[rows, columns] = most_likely(logits)
            if store is not None:
                store(index, rows, columns, logits)
        if lone.nodata is not None:
            classes[lone.nodata] = self.labels.ignore_index
        return classes


@contextlib.contextmanager
def _probabilities(path: Path, shape: tuple[int, ...]) -> Iterator[_Store]:
    """Streams a `.npy` of slices, rows, columns and classes. With 0 slices, it lacks that axis."""
    count, height, width, classes = shape
    header = {"descr": "<f4", "fortran_order": False, "shape": shape if count else shape[1:]}
    with atomic_path(path) as scratch, scratch.open("wb") as file:
        np.lib.format.write_array_header_1_0(file, header)
        start = file.tell()
        file.truncate(start + max(count, 1) * height * width * classes * 4)

        def store(index: int, rows: slice, columns: slice, logits: np.ndarray) -> None:
            for row, values in enumerate(
                softmax(logits).astype("<f4"), index * height + rows.start
            ):
                file.seek(start + (row * width + columns.start) * values[0].nbytes)
                file.write(values.tobytes())

        yield store
