"""Predicts classes or probabilities for images of any size."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np

from tfrobust.faults import Fault, FaultError, UsageError
from tfrobust.segmentation.data.geometry import Size
from tfrobust.segmentation.data.images.resizing import (
    between_slices,
    resample_volume,
    resampled_shape,
)
from tfrobust.segmentation.predict.runtimes import Runtime, keras_runtime, onnx_runtime
from tfrobust.segmentation.predict.tiling import (
    Block,
    Span,
    as_block,
    blended_blocks,
    interpolate,
    spans,
)
from tfrobust.segmentation.predict.volume_tiling import slices_of_logits
from tfrobust.segmentation.tasks import TASKS

if TYPE_CHECKING:
    import keras

    from tfrobust.segmentation.export.backend import Model

_OVERLAP = 128
_MANY_CLASSES = 32
# A model that fails at some size is tried again on an input padded to a multiple of these.
_STRIDES = (1, 32, 128)


class Predictor:
    """Predicts with a segmentation model, in blended tiles where an image is large.

    ```python
    classes = Predictor.from_keras(model).predict(image)
    ```

    Args:
        runtime: What runs the model.
        resize: The height and width that training resized its images to, if it did. A run's
            model knows this itself.
        tile_size: The longest side that the model is given at once. By default 768, or 512 for
            more than 32 classes. A model with a fixed input size gets tiles of that size.

    Attributes:
        preparation: What is done to an image before the network sees it.
        takes_volumes: Whether the model is 3D.
    """

    def __init__(
        self, runtime: Runtime, *, resize: Size | None = None, tile_size: int | None = None
    ) -> None:
        self.takes_volumes, self._given_tile_size = len(runtime.input_shape) == 5, tile_size
        if tile_size is None:
            tile_size = 512 if (runtime.output_shape[-1] or 0) > _MANY_CLASSES else 768
        if tile_size < 1:
            raise UsageError(f"tile_size is {tile_size}. Give 1 or more.")
        self._runtime = runtime
        self.preparation = runtime.preparation
        if resize is not None and tuple(resize) != self.preparation.resize:
            self.preparation = self.preparation.resizing(resize)
        self._tile_size = tile_size
        self._strides: tuple[int, ...] = _STRIDES

    @classmethod
    def from_keras(
        cls, model: keras.Model, *, resize: Size | None = None, tile_size: int | None = None
    ) -> Predictor:
        """Predicts with a functional or Sequential model, always with its current weights."""
        return cls(keras_runtime(model), resize=resize, tile_size=tile_size)

    @classmethod
    def from_onnx(
        cls, model: Model, *, resize: Size | None = None, tile_size: int | None = None
    ) -> Predictor:
        """Predicts with an ONNX file through ONNX Runtime, without loading TensorFlow."""
        return cls(onnx_runtime(model), resize=resize, tile_size=tile_size)

    def predict(
        self,
        images: np.ndarray,
        *,
        probabilities: bool = False,
        output_size: Size | None = None,
        spacing: Sequence[float] | None = None,
    ) -> np.ndarray:
        """Returns a class number for each pixel, or a float32 probability for each class.

        A model of objects gives the number of each pixel's object, and a multilabel model a last
        axis that is true for each class that is there.

        Args:
            images: Raw pixels: one image as (H, W) or (H, W, C), or a batch as (N, H, W, C). A
                run's model converts them as it does files, and takes a volume as a batch of slices.
            probabilities: Whether to return probabilities, along a last axis.
            output_size: The height and width of the result. By default, those of the image.
            spacing: For a 3D model, the millimetres between the slices, the rows and the columns.
                By default, those that it was trained at.

        Raises:
            FaultError: If an image cannot be converted, or the model's output is not finite.
        """
        images = np.asanyarray(images)
        if images.ndim not in (2, 3, 4) or not images.size:
            raise self._wrong_shape(images)
        if self.takes_volumes:
            if images.ndim == 2:
                raise self._wrong_shape(images)
            images = images if images.ndim == 4 else images[..., None]
        batch = images if images.ndim == 4 else np.atleast_3d(images)[None]
        converted = self.preparation.converted(
            batch, self._runtime.input_shape[-1] or batch.shape[3]
        )
        results = self.predict_slices(converted, spacing, probabilities, output_size)
        return results if images.ndim == 4 else results[0]

    def predict_slices(
        self,
        slices: Iterable[np.ndarray],
        spacing: Sequence[float] | None,
        probabilities: bool,
        output_size: Size | None,
    ) -> np.ndarray:
        """Does what `predict` does, for a batch or a volume that the reader has converted."""
        if self.takes_volumes:
            logits = self.slice_logits(np.stack(list(slices)), spacing, output_size)
            return np.stack(
                [self._collected([as_block(e)], e.shape[:2], probabilities) for e in logits]
            )
        predict = functools.partial(self.predict_converted, probabilities=probabilities)
        return np.stack([predict(image, output_size=output_size) for image in slices])

    def predict_converted(
        self, image: np.ndarray, *, probabilities: bool = False, output_size: Size | None = None
    ) -> np.ndarray:
        """Does what `predict` does, for one image that the reader has converted."""
        blocks = self.logits(np.asarray(image), output_size=output_size)
        return self._collected(blocks, output_size or image.shape[:2], probabilities)

    def slice_logits(
        self, volume: np.ndarray, spacing: Sequence[float] | None, output_size: Size | None = None
    ) -> Iterator[np.ndarray]:
        """Yields a 3D model's logits for each slice of a converted volume, on its own grid."""
        shape = resampled_shape(volume.shape, spacing, self.preparation.spacing)
        height, width = _result_size(output_size, volume.shape[1:])
        slices = slices_of_logits(
            lambda window: self._checked(window, lambda x: self._runtime.run(x[None])[0]),
            resample_volume(volume, shape),
            self._given_tile_size,
        )
        rows, columns = _centres(height, height, shape[1]), _centres(width, width, shape[2])
        for each in between_slices(slices, shape[0], len(volume)):
            yield interpolate(each, rows, columns)

    def logits(self, image: np.ndarray, *, output_size: Size | None = None) -> Iterator[Block]:
        """Yields the rows, columns and logits of small blocks that cover a converted image."""
        image = image[..., None] if image.ndim == 2 else image
        channels = self._runtime.input_shape[3]
        if (
            self.takes_volumes
            or image.ndim != 3
            or not image.size
            or channels not in (None, image.shape[2])
        ):
            raise self._wrong_shape(image)
        height, width = _result_size(output_size, image.shape)
        image = self.preparation.resized(image)
        return blended_blocks(
            lambda rows, columns: self._checked(image[rows, columns], self._run_padded),
            self._spans(image.shape[0], height, self._runtime.input_shape[1]),
            self._spans(image.shape[1], width, self._runtime.input_shape[2]),
        )

    def _wrong_shape(self, images: np.ndarray) -> UsageError:
        channels = self._runtime.input_shape[-1] or "channels"
        if self.takes_volumes:
            return UsageError(
                f"The model takes a volume of shape (slices, height, width, {channels}), "
                f"and got {images.shape}."
            )
        return UsageError(
            f"The model takes images of shape (height, width, {channels}), "
            f"or a batch of them, and got {images.shape}."
        )

    def _spans(self, length: int, output_length: int, fixed: int | None) -> list[Span]:
        tile = fixed or self._tile_size
        overlap = min(_OVERLAP, tile // 2)
        return spans(length, output_length, tile=tile, overlap=overlap, fixed=fixed is not None)

    def _collected(
        self, blocks: Iterable[Block], size: Sequence[int], probabilities: bool
    ) -> np.ndarray:
        whole = task = None
        for rows, columns, logits in blocks:
            task = task or TASKS[self.preparation.task].for_outputs(logits.shape[-1])
            values = task.probabilities(logits) if probabilities else task.decide(logits)
            if whole is None:
                whole = np.empty((*size, *values.shape[2:]), values.dtype)
            whole[rows, columns] = values
        assert whole is not None and task is not None
        return whole if probabilities else task.as_array(task.result(whole))

    def _checked(self, tile: np.ndarray, run: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        tile = tile.astype(np.float32)
        _require_finite(tile, "the image has NaN or infinite pixels")
        logits = run(tile)
        _require_finite(logits, "the model's output is NaN or infinite")
        if logits.shape[-1] == 1 and TASKS[self.preparation.task].activation == "softmax":
            logits = np.concatenate([np.zeros_like(logits), logits], axis=-1)
        return logits

    def _run_padded(self, tile: np.ndarray) -> np.ndarray:
        """Runs the model at the nearest size that it accepts, and returns logits for `tile`."""
        batch, *fixed = self._runtime.input_shape[:3]
        while True:
            stride = self._strides[0]
            size = [f or -(-n // stride) * stride for f, n in zip(fixed, tile.shape, strict=False)]
            margins = [(0, full - n) for full, n in zip(size, tile.shape, strict=False)]
            padded = np.pad(tile, [*margins, (0, 0)], "symmetric")
            try:
                logits = self._runtime.run(np.repeat(padded[None], batch or 1, axis=0))[0]
            except Exception:  # Each runtime has its own errors for sizes that do not line up.
                if len(self._strides) == 1 or None not in fixed:
                    self._strides = _STRIDES
                    raise
            else:
                if list(logits.shape[:2]) == size:
                    return logits[: tile.shape[0], : tile.shape[1]]
                if stride > 1 or None not in fixed:
                    axes = zip(tile.shape, size, logits.shape, strict=False)
                    return interpolate(logits, *(_centres(*axis) for axis in axes))
            self._strides = self._strides[1:]


def _result_size(output_size: Size | None, shape: Sequence[int]) -> Size:
    if output_size and min(output_size) < 1:
        raise UsageError(f"output_size is {output_size}. Give a height and width of 1 or more.")
    return output_size or (shape[0], shape[1])


def _centres(count: int, input_length: int, output_length: int) -> np.ndarray:
    """Returns where the first pixels of an input lie in a coarser output."""
    centres = (np.arange(count) + 0.5) * output_length / input_length - 0.5
    return np.clip(centres, 0, output_length - 1)


def _require_finite(values: np.ndarray, message: str) -> None:
    if not np.isfinite(values).all():
        raise FaultError(Fault(code="non_finite", stage="check", message=message))
