"""`bundle.zip`: a trained model, with all that is needed to use it on another machine."""

from __future__ import annotations

import dataclasses
import io
import json
import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import tfrobust
from tfrobust.core.storage import (
    explaining_full_disk,
    is_remote,
    local_copy,
    output_file,
    write_json,
)
from tfrobust.faults import UsageError, say
from tfrobust.segmentation.data import ImageFormat, LabelScheme
from tfrobust.segmentation.predict.bundle_zip import BundleZip, write_archive
from tfrobust.segmentation.predict.errors import ExportError, first_line
from tfrobust.segmentation.predict.keras_file import CustomObjects, read_model, save_model
from tfrobust.segmentation.predict.predictor import Predictor
from tfrobust.segmentation.predict.tiling import Size

if TYPE_CHECKING:
    import keras

KERAS_MEMBER = "model.keras"

_BUNDLE = "bundle.zip"
_ONNX = "model.onnx"
_CONFIG = "config.toml"
_LABELS = "labels.json"
_METRICS = "metrics.json"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Bundle:
    """A bundle whose checksums hold. The models stay in the file until they are asked for.

    Attributes:
        labels: How masks become classes, and back.
        image_format: The channels and depth of the images that the model was trained on.
        scaling: The `mean` and `std` of each channel. Both models apply them themselves.
        resize: The height and width that training resized its images to, if it did.
        config: The text of `config.toml`.
        metrics: The document of `metrics.json`, if the model was scored.
        onnx_problem: Why there is no ONNX file, or `None` if there is one.
    """

    labels: LabelScheme
    image_format: ImageFormat
    scaling: dict[str, list[float]] | None
    resize: Size | None
    config: str
    metrics: dict[str, Any] | None
    onnx_problem: str | None
    _archive: BundleZip = dataclasses.field(repr=False, compare=False)

    def keras_model(self, *, custom_objects: CustomObjects = None) -> keras.Model:
        """Returns the Keras model, which takes raw pixel values."""
        file = io.BytesIO(self._archive.read(KERAS_MEMBER))
        return read_model(file, shown_as=self._archive.shown_as, custom_objects=custom_objects)

    def predictor(
        self,
        runtime: str = "keras",
        *,
        custom_objects: CustomObjects = None,
        tile_size: int | None = None,
    ) -> Predictor:
        """Returns a predictor that runs `keras`, or `onnx` without loading TensorFlow."""
        if runtime == "keras":
            model = self.keras_model(custom_objects=custom_objects)
            return Predictor.from_keras(model, resize=self.resize, tile_size=tile_size)
        if runtime == "onnx":
            return Predictor.from_onnx(self._onnx(), resize=self.resize, tile_size=tile_size)
        raise UsageError(f"There is no runtime {runtime!r}. Choose keras or onnx.")

    def export_onnx(self, path: str | os.PathLike[str]) -> None:
        """Writes the ONNX file that was verified when the bundle was made."""
        content = self._onnx()
        with output_file(path) as scratch:
            scratch.write_bytes(content)

    def _onnx(self) -> bytes:
        if self.onnx_problem is not None:
            raise ExportError(
                f"{self._archive.shown_as} has no ONNX file, and predicts only through Keras. "
                f"{self.onnx_problem}"
            )
        return self._archive.read(_ONNX)


def write_bundle(
    path: str | os.PathLike[str],
    model: keras.Model,
    *,
    labels: LabelScheme,
    image_format: ImageFormat,
    config: str,
    resize: Size | None = None,
    metrics: Mapping[str, Any] | None = None,
) -> None:
    """Writes a bundle, whole or not at all. `model` takes raw pixel values.

    A model that cannot be exported is bundled without ONNX. The reason is printed and stored.
    """
    from tfrobust.segmentation.export.export import export_onnx
    from tfrobust.segmentation.networks import input_scaling

    with explaining_full_disk(path), tempfile.TemporaryDirectory(prefix="tfrobust-") as name:
        folder = Path(name)
        save_model(model, folder / KERAS_MEMBER)
        (folder / _CONFIG).write_bytes(config.encode(errors="backslashreplace"))
        write_json(folder / _LABELS, labels.to_dict())
        if metrics is not None:
            write_json(folder / _METRICS, metrics)
        problem = None
        try:
            metadata = {"class_sources": json.dumps(labels.sources), "resize": json.dumps(resize)}
            export_onnx(model, folder / _ONNX, class_names=labels.names, metadata=metadata)
        except ExportError as error:
            problem = str(error)
            say(f"the bundle has no ONNX file, and predicts only through Keras. {problem}")
        facts = {
            "tfrobust": tfrobust.__version__,
            "image_format": dataclasses.asdict(image_format),
            "scaling": input_scaling(model),
            "resize": resize,
            "onnx_problem": problem,
        }
        with output_file(path) as scratch:
            write_archive(scratch, {file.name: file for file in sorted(folder.iterdir())}, facts)


def read_bundle(source: str | os.PathLike[str]) -> Bundle:
    """Opens and checks a bundle, or that of a run folder, at a path or URL."""
    archive = BundleZip(*_locate(os.fspath(source)))
    manifest = archive.manifest
    try:
        archive.read(KERAS_MEMBER)
        if manifest["onnx_problem"] is None:
            archive.read(_ONNX)
        scored = _METRICS in manifest["files"]
        height, width = manifest["resize"] or (0, 0)
        return Bundle(
            labels=LabelScheme.from_dict(json.loads(archive.read(_LABELS))),
            image_format=ImageFormat(**manifest["image_format"]),
            scaling=manifest["scaling"],
            resize=(int(height), int(width)) if height else None,
            config=archive.read(_CONFIG).decode(),
            metrics=json.loads(archive.read(_METRICS)) if scored else None,
            onnx_problem=manifest["onnx_problem"],
            _archive=archive,
        )
    except UsageError:
        raise
    except (KeyError, TypeError, ValueError, RecursionError) as error:
        raise archive.damaged(f"an entry is missing or malformed ({first_line(error)})") from error


def _locate(source: str) -> tuple[Path, str]:
    """Returns the local file, and its name for messages. Of a remote run, only it is fetched."""
    if is_remote(source):
        url = source if source.lower().endswith(".zip") else f"{source.rstrip('/')}/{_BUNDLE}"
        return local_copy(url), url
    path = Path(source)
    if path.is_dir():
        if (path / _CONFIG).is_file() and not (path / _BUNDLE).exists():
            raise UsageError(
                f"The run {source} has no {_BUNDLE}, since it has not finished. "
                "Run the same train command again to finish it."
            )
        path /= _BUNDLE
    if not path.is_file():
        raise UsageError(f"There is no file {path}. Name a run folder or its {_BUNDLE}.")
    return path.absolute(), str(path)
