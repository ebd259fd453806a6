"""Writes and reads `.keras` files. Reading runs no code from the file."""

from __future__ import annotations

import base64
import json
import marshal
import os
import shutil
import sys
import tempfile
import types
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

from tfrobust.core.storage import StorageError, explaining_full_disk, output_file
from tfrobust.faults import UsageError, printable
from tfrobust.segmentation.predict.bundle_zip import check_unpacked_size
from tfrobust.segmentation.predict.errors import first_line

if TYPE_CHECKING:
    import keras

CustomObjects = Mapping[str, Any] | None
File = Path | IO[bytes]

_CONFIG = "config.json"
# These layers load a program from a path or from bytes that their configuration gives.
_PROGRAM_LAYERS = ("TFSMLayer", "TorchModuleWrapper")


def save_model(model: keras.Model, path: str | os.PathLike[str]) -> None:
    """Writes a functional model without its optimizer and loss, whole or not at all."""
    import keras

    bare = model
    if isinstance(model, keras.Function):
        bare = keras.Model(model.input, model.output, name=model.name)
    with output_file(path) as scratch:
        try:
            bare.save(scratch)
        except (NotImplementedError, TypeError) as error:
            raise UsageError(
                f"The model cannot be saved: {first_line(error)} "
                "Give each custom layer a get_config that returns its arguments."
            ) from error


def remove_source_folders(path: Path) -> None:
    """Cuts the path of the script that Keras stores with a lambda, in a file that we have saved."""
    with zipfile.ZipFile(path) as archive:
        config = json.loads(archive.read(_CONFIG))
        lambdas = [
            each["config"] for each in _entries(config) if each["class_name"] == "__lambda__"
        ]
        if not lambdas:
            return
        members = {name: archive.read(name) for name in archive.namelist()}
    for function in lambdas:
        # A Lambda layer stores its function's code under one key, and any other layer in a list.
        holder, key = (function, "code") if "code" in function else (function["value"], 0)
        code = _without_folder(marshal.loads(base64.b64decode(holder[key])))
        holder[key] = base64.b64encode(marshal.dumps(code)).decode()
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in (members | {_CONFIG: json.dumps(config).encode()}).items():
            archive.writestr(name, content)


def _without_folder(code: Any) -> Any:
    if not isinstance(code, types.CodeType):
        return code
    inner = tuple(map(_without_folder, code.co_consts))
    return code.replace(co_filename=os.path.basename(code.co_filename), co_consts=inner)


def read_model(file: File, *, shown_as: str, custom_objects: CustomObjects) -> keras.Model:
    """Returns the model in a `.keras` file, not compiled."""
    import keras

    import tfrobust.models  # noqa: F401  Registers the zoo's layers.

    objects = dict(custom_objects or {})
    with tempfile.TemporaryDirectory(prefix="tfrobust-") as folder:
        bare = Path(folder, "model.keras")
        try:
            with explaining_full_disk(bare):
                config = _copy_uncompiled(file, bare, shown_as)
        except (UsageError, StorageError):
            raise
        except Exception as error:
            raise UsageError(
                f"{shown_as} is damaged, or is not a Keras model ({first_line(error)}). "
                "Copy it again."
            ) from error
        _check(config, shown_as, objects)
        try:
            return keras.saving.load_model(bare, objects, compile=False, safe_mode=True)
        except Exception as error:
            cause: BaseException = error
            while isinstance(cause, TypeError) and cause.__context__ is not None:
                cause = cause.__context__
            remedy = "Pass your own layers and functions as custom_objects, or copy it again."
            raise UsageError(f"Cannot load {shown_as}: {first_line(cause)} {remedy}") from error


def _copy_uncompiled(source: File, target: Path, shown_as: str) -> Any:
    """Returns the configuration, less the losses that Keras would rebuild for nested models."""
    with zipfile.ZipFile(source) as original, zipfile.ZipFile(target, "w") as copy:
        check_unpacked_size(original, shown_as)
        config = json.loads(original.read(_CONFIG))
        for entry in _entries(config):
            entry.pop("compile_config", None)
        copy.writestr(_CONFIG, json.dumps(config))
        for name in set(original.namelist()) - {_CONFIG}:
            with original.open(name) as member, copy.open(name, "w", force_zip64=True) as written:
                shutil.copyfileobj(member, written)
    return config


def _check(config: Any, shown_as: str, custom_objects: dict[str, Any]) -> None:
    """Refuses a model that holds code, or that Keras would import a module to rebuild."""
    import keras

    missing = set()
    for entry in _entries(config):
        kind, module = entry["class_name"], entry.get("module")
        if kind == "__lambda__" or kind in _PROGRAM_LAYERS:
            raise UsageError(
                f"{shown_as} holds code ({'a lambda' if kind == '__lambda__' else kind}), which "
                "is never run. Rebuild the model with a layer class in its place, and pass that "
                "as custom_objects."
            )
        name = str(
            entry.get("config") if kind == "function" else entry.get("registered_name") or kind
        )
        if keras.saving.get_registered_object(name, custom_objects) is not None:
            continue
        is_stock = str(module).partition(".")[0] == "keras" and module in sys.modules
        if module not in (None, "builtins") and not is_stock:
            missing.add(name)
    if missing:
        names = printable(", ".join(sorted(missing)))
        raise UsageError(
            f"{shown_as} uses {names}, which Keras does not have. Load it from Python, and pass "
            "each as custom_objects={name: class}. Its ONNX file needs none of them."
        )


def _entries(config: Any) -> Iterator[dict[str, Any]]:
    """Yields each serialised object within `config`."""
    waiting = [config]
    while waiting:
        each = waiting.pop()
        if isinstance(each, list):
            waiting += each
        elif isinstance(each, dict):
            waiting += each.values()
            if "class_name" in each and isinstance(each.get("module"), str | None):
                yield each
