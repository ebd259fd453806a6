"""Writes a trained model for others to run, and says what that costs in size, time and score."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import os
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from tfrobust.core.storage import output_file
from tfrobust.faults import FaultError, FaultLog, UsageError
from tfrobust.segmentation.learner.config import LearnerConfig
from tfrobust.segmentation.learner.inherited_config import inherited_config, own_data
from tfrobust.segmentation.predict.bundle import Bundle, export_model, read_bundle
from tfrobust.segmentation.predict.loading import load_model
from tfrobust.segmentation.predict.predictor import Predictor
from tfrobust.segmentation.predict.runtimes import Runtime, onnx_runtime

if TYPE_CHECKING:
    import keras

    from tfrobust.segmentation.learner.data import Data

FORMATS = {".onnx": "ONNX Runtime", ".tflite": "TFLite"}

_CALIBRATION_IMAGES, _CALIBRATION_SIDE = 32, 384
_TIMED_SIDE, _TIMED_SECONDS = 256, 0.5
_WORTHWHILE_GAIN, _TOLERABLE_LOSS = 1.5, 0.01


@dataclasses.dataclass(frozen=True)
class Shipment:
    """One export.

    Attributes:
        source: A run folder, a bundle or a `.keras` file.
        out: The file to write. Its extension chooses the format.
        int8: Whether to quantize, by the run's own data.
        flips: Whether to keep the averaging over mirror images, if the model has it.
        data: Where that data is now, if it is not where the run has it.
    """

    source: str
    out: str
    int8: bool = False
    flips: bool = True
    data: str | None = None

    def write(self) -> list[str]:
        """Writes the file, and returns the lines to print."""
        if self._extension not in FORMATS:
            raise UsageError(
                f"export cannot write {self._extension}. End --out in .onnx or .tflite."
            )
        with output_file(self.out) as scratch:
            data = self._own_data() if self.int8 else None
            content, lines = self._converted(()), []
            runtime = self._runtime(content)
            if data is not None:
                exact, content = runtime, self._converted(list(self._calibration(data)), content)
                runtime = self._runtime(content)
                lines = self._comparison(exact, runtime, data)
            scratch.write_bytes(content)
        how = "int8" if self.int8 else f"verified against Keras in {FORMATS[self._extension]}"
        cost = f"Size: {len(content) / 1e6:,.2f} MB"
        if timed := self._timed(runtime):
            cost += (
                f". One {'x'.join(map(str, timed[0]))} input takes {timed[1] * 1000:,.1f} ms here"
            )
        return [f"Wrote {self.out}, {how}", cost, *lines]

    @property
    def _extension(self) -> str:
        return os.path.splitext(self.out)[1].lower() or ".onnx"

    @functools.cached_property
    def _bundle(self) -> Bundle | None:
        return None if self.source.endswith(".keras") else read_bundle(self.source)

    @functools.cached_property
    def _model(self) -> keras.Model:
        from tfrobust.segmentation.networks.layers.mirroring import without_mirroring

        model = self._bundle.keras_model() if self._bundle else load_model(self.source)
        model = self._bundle.preparation.around(model) if self._bundle else model
        return model if self.flips else without_mirroring(model)

    def _converted(self, calibration: list[np.ndarray] | tuple[()], exact: bytes = b"") -> bytes:
        bundle = self._bundle
        if self._extension == ".tflite":
            from tfrobust.segmentation.export.tflite import to_tflite

            if not (calibration and bundle):
                return to_tflite(self._model)
            if bundle.preparation.per_volume:
                raise UsageError(
                    "This model scales each volume, which int8 TFLite cannot. Export ONNX."
                )
            # In int8 there is no room for the values that mark missing pixels.
            plain = dataclasses.replace(bundle.preparation, depth=None)
            return to_tflite(plain.around(self._model), calibration)
        if calibration:
            from tfrobust.segmentation.export.quantization import to_int8

            return to_int8(exact, calibration)
        if bundle and self.flips:
            return bundle.onnx()
        from tfrobust.segmentation.export.export import export_onnx

        with tempfile.TemporaryDirectory(prefix="tfrobust-") as folder:
            path = Path(folder, "model.onnx")
            if bundle:
                export_model(self._model, path, bundle.labels, bundle.preparation)
            else:
                export_onnx(self._model, path)
            return path.read_bytes()

    def _runtime(self, content: bytes) -> Runtime | None:
        """Returns `None` for a model that is not one of images."""
        if self._extension == ".onnx":
            with contextlib.suppress(UsageError):
                return onnx_runtime(content)
            return None
        from tfrobust.segmentation.export.tflite import tflite_function
        from tfrobust.segmentation.predict.preparation import Preparation

        preparation = self._bundle.preparation.resizing(None) if self._bundle else Preparation()
        shapes = (1, *self._model.input.shape[1:]), tuple(self._model.output.shape)
        return Runtime(tflite_function(content), *shapes, preparation)

    def _own_data(self) -> Data:
        from tfrobust.segmentation.learner.data import Data

        if self._bundle is None:
            raise UsageError(
                "--int8 calibrates on a run's data. Name the run folder or its bundle."
            )
        places = {"data": self.data} if self.data else own_data(self._bundle, origin=self.source)
        config = inherited_config(self._bundle, LearnerConfig(**places), origin=self.source)
        return Data(config.with_absolute_paths(), {}, class_names=None, bundle=self._bundle)

    def _calibration(self, data: Data) -> Iterator[np.ndarray]:
        """Yields the middle of some training images, at the scale at which they are given."""
        assert data.loader is not None and self._bundle is not None
        pairs = data.pairs("train") or data.pairs("all")
        is_3d = data.has_volumes and self._config.dims == 3
        side = 64 if is_3d else _CALIBRATION_SIDE
        for each in pairs[:: 1 + len(pairs) // _CALIBRATION_IMAGES]:
            with contextlib.suppress(FaultError):
                image = (
                    data.loader.read_volume([each.pair]) if is_3d else data.loader.read(each.pair)
                ).image
                if self._extension == ".onnx" and not is_3d:
                    image = self._bundle.preparation.resized(image)
                middle = (slice(max((n - side) // 2, 0), (n + side) // 2) for n in image.shape[:-1])
                yield image[tuple(middle)].astype(np.float32)

    @functools.cached_property
    def _config(self) -> LearnerConfig:
        return (
            inherited_config(self._bundle, LearnerConfig(), origin=self.source)
            if self._bundle
            else LearnerConfig()
        )

    def _comparison(
        self, exact: Runtime | None, quantized: Runtime | None, data: Data
    ) -> list[str]:
        from tfrobust.segmentation.learner.scoring import TiledScoring, accountant_without_limits

        assert exact is not None and quantized is not None
        split, accountant = (
            "val" if data.has("val") else "all",
            accountant_without_limits(FaultLog(echo=False)),
        )
        before, after = (
            TiledScoring(Predictor(each), data, split).score(accountant).metrics["mean_iou"] or 0
            for each in (exact, quantized)
        )
        slow, fast = ((self._timed(each) or ((), 1.0))[1] for each in (exact, quantized))
        lines = [
            f"Mean IoU on the {split} split: {before:.3f} in float32, {after:.3f} in int8 "
            f"({after - before:+.3f})",
            f"Speed: {slow / fast:.1f} times that of float32",
        ]
        if before - after > _TOLERABLE_LOSS:
            lines.append(
                f"warning: int8 is not within {_TOLERABLE_LOSS} of float32. Export without --int8"
            )
        if slow / fast < _WORTHWHILE_GAIN:
            lines.append(f"warning: int8 is not {_WORTHWHILE_GAIN} times as fast on this machine")
        return lines

    def _timed(self, runtime: Runtime | None) -> tuple[tuple[int, ...], float] | None:
        """Returns a size like that of the training images, and the least seconds that it takes."""
        if runtime is None or runtime.input_shape[-1] is None:
            return None
        config = self._config
        usual = (
            config.patch_size
            or config.resize_from
            or config.resize
            or itertools.repeat(_TIMED_SIDE)
        )
        size = tuple(fixed or n for fixed, n in zip(runtime.input_shape[1:-1], usual, strict=False))
        image = np.ones((*size, runtime.input_shape[-1]), np.float32)
        batch, rounds = (
            runtime.preparation.resized(image)[None] if len(size) == 2 else image[None],
            list[float](),
        )
        while len(rounds) < 2 or sum(rounds) < _TIMED_SECONDS:
            start = time.perf_counter()
            runtime.run(batch.repeat(runtime.input_shape[0] or 1, axis=0))
            rounds.append(time.perf_counter() - start)
        return size, min(rounds)
