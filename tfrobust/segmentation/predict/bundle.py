"""`bundle.zip`: a trained model, with all that is needed to use it on another machine."""

from __future__ import annotations

import dataclasses
import io
import json
import os
import re
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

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
from tfrobust.segmentation.data.geometry import Size
from tfrobust.segmentation.data.labels.scheme import is_of_first_release
from tfrobust.segmentation.data.layouts.discovery import NO_LISTS
from tfrobust.segmentation.predict.bundle_zip import BundleZip, write_archive
from tfrobust.segmentation.predict.errors import ExportError, first_line
from tfrobust.segmentation.predict.keras_file import (
    CustomObjects,
    read_model,
    remove_source_folders,
    save_model,
)
from tfrobust.segmentation.predict.predictor import Predictor
from tfrobust.segmentation.predict.preparation import Preparation
from tfrobust.segmentation.predict.runtimes import keras_runtime, onnx_runtime
from tfrobust.segmentation.tasks import task_of

if TYPE_CHECKING:
    import keras

KERAS_MEMBER = "model.keras"

_BUNDLE = "bundle.zip"
_ONNX = "model.onnx"
_CONFIG = "config.toml"
_LABELS = "labels.json"
_METRICS = "metrics.json"
_FOLDERS = re.compile(r"""(?<![^\s"'(=])(?:[A-Za-z]:)?[/\\](?:[^\s"'/\\]+[/\\])+""")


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
        preparation: All that training did to its images. From version 3, both models do it.
        data: What the bundle records of its data, in place of paths. `None` before version 3.
        implied: The settings that its release had no key for, and that today's defaults change.
        run: The path or URL of the run folder, if the bundle may lie in one.
    """

    labels: LabelScheme
    image_format: ImageFormat
    scaling: dict[str, list[float]] | None
    resize: Size | None
    config: str
    metrics: dict[str, Any] | None
    onnx_problem: str | None
    preparation: Preparation = dataclasses.field(default_factory=Preparation)
    data: dict[str, Any] | None = None
    implied: dict[str, Any] = dataclasses.field(default_factory=dict)
    run: str | None = dataclasses.field(default=None, compare=False)
    _archive: BundleZip = dataclasses.field(repr=False, compare=False)

    def keras_model(self, *, custom_objects: CustomObjects = None) -> keras.Model:
        """Returns the Keras model, which takes raw pixel values."""
        file = io.BytesIO(self._archive.read(KERAS_MEMBER))
        return read_model(file, shown_as=self._archive.shown_as, custom_objects=custom_objects)

    @property
    def fastest_runtime(self) -> Literal["keras", "onnx"]:
        """`onnx` if the bundle has such a file, and else `keras`."""
        return "onnx" if self.onnx_problem is None else "keras"

    def predictor(
        self,
        runtime: str = "keras",
        *,
        custom_objects: CustomObjects = None,
        tile_size: int | None = None,
    ) -> Predictor:
        """Returns a predictor that runs `keras`, or `onnx` without loading TensorFlow."""
        if runtime == "keras":
            made = keras_runtime(self.keras_model(custom_objects=custom_objects))
        elif runtime == "onnx":
            made = onnx_runtime(self.onnx())
        else:
            raise UsageError(f"There is no runtime {runtime!r}. Choose keras or onnx.")
        made = dataclasses.replace(made, preparation=self.preparation)
        return Predictor(made, tile_size=tile_size)

    def export_onnx(self, path: str | os.PathLike[str]) -> None:
        """Writes the ONNX file that was verified when the bundle was made."""
        content = self.onnx()
        with output_file(path) as scratch:
            scratch.write_bytes(content)

    def onnx(self) -> bytes:
        """Returns the content of the ONNX file."""
        if self.onnx_problem is not None:
            raise ExportError(
                f"{self._archive.shown_as} has no ONNX file, and predicts only through Keras. "
                f"{self.onnx_problem}"
            )
        return self._archive.read(_ONNX)


def export_model(
    model: keras.Model, path: str | os.PathLike[str], labels: LabelScheme, preparation: Preparation
) -> None:
    """Writes a run's model as ONNX, with its classes in the metadata."""
    from tfrobust.segmentation.export.export import export_onnx

    resize = None if preparation.resize_from else preparation.resize
    metadata = {"class_sources": json.dumps(labels.sources), "resize": json.dumps(resize)}
    export_onnx(model, path, class_names=task_of(labels).outputs, metadata=metadata)


def write_bundle(
    path: str | os.PathLike[str],
    model: keras.Model,
    *,
    labels: LabelScheme,
    image_format: ImageFormat,
    config: str,
    resize: Size | None = None,
    preparation: Preparation | None = None,
    data: Mapping[str, Any] | None = None,
    metrics: Mapping[str, Any] | None = None,
) -> None:
    """Writes a bundle, whole or not at all. `model` takes raw pixel values.

    A model that cannot be exported is bundled without ONNX. The reason is printed and stored.
    Without a `preparation`, it is that of `image_format` and `resize`.
    """
    from tfrobust.segmentation.networks import input_scaling

    preparation = preparation or Preparation.of(image_format).resizing(resize)
    preparation = dataclasses.replace(preparation, task=labels.task)
    with explaining_full_disk(path), tempfile.TemporaryDirectory(prefix="tfrobust-") as name:
        folder = Path(name)
        save_model(model, folder / KERAS_MEMBER)
        remove_source_folders(folder / KERAS_MEMBER)
        (folder / _CONFIG).write_bytes(config.encode(errors="backslashreplace"))
        write_json(folder / _LABELS, labels.to_dict())
        if metrics is not None:
            write_json(folder / _METRICS, metrics)
        problem = None
        try:
            export_model(model, folder / _ONNX, labels, preparation)
        except ExportError as error:
            say(f"the bundle has no ONNX file, and predicts only through Keras. {error}")
            problem = _FOLDERS.sub("", str(error))
        facts = {
            "tfrobust": tfrobust.__version__,
            "image_format": dataclasses.asdict(image_format),
            "scaling": input_scaling(model),
            "resize": preparation.resize,
            "preparation": dataclasses.asdict(preparation),
            "data": dict(data or {}),
            "onnx_problem": problem,
        }
        with output_file(path) as scratch:
            write_archive(scratch, {file.name: file for file in sorted(folder.iterdir())}, facts)


def read_bundle(source: str | os.PathLike[str]) -> Bundle:
    """Opens and checks a bundle, or that of a run folder, at a path or URL."""
    path, shown_as = _locate(os.fspath(source))
    archive = BundleZip(path, shown_as)
    manifest = archive.manifest
    folder, name = os.path.split(shown_as if is_remote(shown_as) else path)
    try:
        archive.read(KERAS_MEMBER)
        if manifest["onnx_problem"] is None:
            archive.read(_ONNX)
        scored = _METRICS in manifest["files"]
        image_format = ImageFormat(**manifest["image_format"])
        preparation = Preparation.of(image_format).resizing(manifest["resize"])
        if "preparation" in manifest:
            preparation = Preparation.from_dict(manifest["preparation"])
        scheme = json.loads(archive.read(_LABELS))
        return Bundle(
            labels=LabelScheme.from_dict(scheme),
            implied=implied_settings(scheme),
            image_format=image_format,
            scaling=manifest["scaling"],
            resize=preparation.resize,
            preparation=preparation,
            config=archive.read(_CONFIG).decode(),
            data=dict(manifest["data"]) if "data" in manifest else None,
            run=folder if name == _BUNDLE else None,
            metrics=json.loads(archive.read(_METRICS)) if scored else None,
            onnx_problem=manifest["onnx_problem"],
            _archive=archive,
        )
    except UsageError:
        raise
    except (KeyError, TypeError, ValueError, RecursionError) as error:
        raise archive.damaged(f"an entry is missing or malformed ({first_line(error)})") from error


def implied_settings(scheme: Mapping[str, Any]) -> dict[str, Any]:
    """Returns what keeps the splits of a stored run. The first release read no split lists."""
    return {"splits": NO_LISTS} if is_of_first_release(scheme) else {}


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
