"""Predicts one image or volume, and writes its outputs."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from tfrobust.core.storage import original_path
from tfrobust.core.storage.outage import Outages
from tfrobust.faults import Fault, FaultError, FaultLog, SampleId, UsageError, with_paths
from tfrobust.segmentation.data import ImageFormat, Pair, ReadLimits, UnlabelledImage
from tfrobust.segmentation.data.images.display import displayable
from tfrobust.segmentation.data.layouts.unlabelled import slices_of
from tfrobust.segmentation.data.reader import read_unlabelled, read_volume
from tfrobust.segmentation.predict.predictor import Predictor
from tfrobust.segmentation.predict.tiling import Block, as_block
from tfrobust.segmentation.predict.writers import WRITERS, overlays, polygons, probabilities
from tfrobust.segmentation.predict.writers.predicted import Predicted
from tfrobust.segmentation.tasks import Labels, Task


@dataclasses.dataclass(frozen=True, kw_only=True)
class Extras:
    """What is asked for beside the masks. These are keywords of `predict_folder`."""

    probabilities: bool = False
    overlay: bool = False
    polygons: bool = False
    min_area: float = 0.0


@dataclasses.dataclass(frozen=True)
class FilePredictor:
    """Predicts files as the model's training read them, and names faults in `log`."""

    predictor: Predictor
    task: Task
    image_format: ImageFormat
    limits: ReadLimits
    log: FaultLog
    outages: Outages
    extras: Extras = dataclasses.field(default_factory=Extras)
    rows: list[dict[str, Any]] = dataclasses.field(default_factory=list)

    def write(self, image: Pair, folder: Path, name: str) -> list[Path]:
        """Writes the outputs for `image` under `name`, and returns the paths of its masks.

        Raises:
            FaultError: Nothing of the image can be used.
        """
        predicted, pictures = self.predict(image, folder, name)
        written = WRITERS[self.task.scheme.task](predicted)
        if self.extras.polygons:
            polygons.write(predicted)
        if pictures is not None:
            overlays.write(predicted, pictures)
        return written

    def predict(self, image: Pair, folder: Path, name: str) -> tuple[Predicted, np.ndarray | None]:
        """Returns the result on the grid of the file, and the pictures for an overlay."""
        parts, task = slices_of(image, self.image_format, self.limits), self.task
        results: dict[int, Labels] = {}
        errors: list[Fault] = []
        turn, geometry, store, pictures = parts[0].turns[0], None, None, None
        with contextlib.ExitStack() as stack:
            for index, read in enumerate(self._readers(parts)):
                try:
                    lone, blocks = read()
                    if geometry is None:
                        geometry, outputs = lone.geometry, len(task.outputs)
                        if self.extras.probabilities:
                            storing = probabilities.storing(folder / name, geometry, outputs, turn)
                            store = stack.enter_context(storing)
                        if self.extras.overlay:
                            pictures = np.zeros((len(parts), *geometry.size, 3), np.uint8)
                    if lone.image.shape[:2] != geometry.size:
                        message = "this page differs in size from the others"
                        raise FaultError(
                            Fault(code="size_mismatch", stage="check", message=message)
                        )
                    decided, nodata = self._decided(lone, blocks, index, store), lone.nodata
                    if pictures is not None:
                        pictures[index] = displayable(lone.image)
                    self.record(*lone.warnings)
                    del lone, blocks  # A large image and its result need not be in memory together.
                    results[index] = self._result(decided, nodata, geometry.pixel_area)
                except FaultError as error:
                    errors.append(error.fault.of(parts[index].id))
            if geometry is None or not results:
                raise FaultError(errors[0])
        self.record(*errors)
        labels = self._joined(results, len(parts)) if geometry.is_stack else results[0]
        if turn is not None:
            labels, geometry = labels.map(turn.back.of_array), geometry.turned(turn.back)
            pictures = None if pictures is None else np.array(turn.back.of_array(pictures))
        return Predicted(folder, name, image.image, labels, geometry, task, self.rows), pictures

    def record(self, *faults: Fault) -> None:
        """Logs faults, with URLs in place of the local copies of remote files."""
        for fault in faults:
            self.log.record(with_paths(fault, original_path))

    def _readers(self, parts: list[Pair]) -> Iterator[Any]:
        """Yields, for each slice, a function that returns it with its logits."""
        settings, predictor = (self.image_format, self.limits), self.predictor

        def alone(part: Pair) -> tuple[UnlabelledImage, Iterator[Block]]:
            lone = self.outages.read(functools.partial(read_unlabelled, part, *settings))
            return lone, predictor.logits(lone.image)

        if not predictor.takes_volumes:
            yield from (functools.partial(alone, part) for part in parts)
            return
        if parts[0].slice is None:
            flat = self.outages.read(functools.partial(read_unlabelled, parts[0], *settings))
            message = f"the model takes volumes, and this is one image of {flat.geometry.size}"
            raise FaultError(
                Fault(code="multi_page", stage="check", message=message).of(parts[0].id)
            )
        whole = self.outages.read(functools.partial(read_volume, parts, *settings))
        try:
            slices = predictor.slice_logits(whole.image, whole.geometry.millimetres)
            for index, logits in enumerate(slices):
                nodata = None if whole.nodata is None else whole.nodata[index]
                warnings = () if index else whole.warnings
                lone = UnlabelledImage(whole.image[index], nodata, warnings, whole.geometry)
                yield functools.partial(tuple, (lone, iter([as_block(logits)])))
        except FaultError as error:
            raise FaultError(error.fault.of(SampleId(parts[0].image))) from None

    def _decided(
        self,
        lone: UnlabelledImage,
        blocks: Iterator[Block],
        index: int,
        store: probabilities.Store | None,
    ) -> np.ndarray:
        task, decided = self.task, np.empty(lone.image.shape[:2], self.task.dtype)
        for rows, columns, logits in blocks:
            if logits.shape[-1] != len(task.outputs):
                raise UsageError(
                    f"The model gives {logits.shape[-1]} logits for each pixel, and there are "
                    f"{task.scheme.num_classes} classes. Use the labels that it was trained with."
                )
            decided[rows, columns] = task.decide(logits)
            if store is not None:
                store(index, rows, columns, task.probabilities(logits))
        return decided

    def _result(self, decided: np.ndarray, nodata: np.ndarray | None, pixel_area: float) -> Labels:
        if nodata is not None:
            decided[nodata] = 0
        result = self.task.result(decided)
        if self.extras.min_area:
            result = self.task.drop_small(result, self.extras.min_area / pixel_area)
        if nodata is not None:
            result.classes[nodata] = self.task.scheme.ignore_index
        return result

    def _joined(self, results: dict[int, Labels], count: int) -> Labels:
        """A slice that could not be used is ignored."""
        blank = next(iter(results.values())).map(np.zeros_like)
        blank.classes[:] = self.task.scheme.ignore_index
        return self.task.stacked([results.get(index, blank) for index in range(count)])
