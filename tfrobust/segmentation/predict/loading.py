"""Loads a Keras model from wherever tfrobust stores one."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from tfrobust.core.storage import is_remote, local_copy
from tfrobust.faults import UsageError
from tfrobust.segmentation.predict.bundle import KERAS_MEMBER, read_bundle
from tfrobust.segmentation.predict.keras_file import CustomObjects, read_model

if TYPE_CHECKING:
    import keras


def load_model(
    path: str | os.PathLike[str], *, custom_objects: CustomObjects = None
) -> keras.Model:
    """Returns the Keras model of a `.keras` file, a run folder or a bundle, at a path or URL.

    ```python
    logits = load_model("runs/nuclei")(images)
    ```

    A run's model takes raw pixel values: its scaling and resizing are inside it. It is not
    compiled. No code from the file is run, and no module that it names is imported.

    Args:
        path: Where the model is.
        custom_objects: Your own layers and functions, by name, unless they are registered.
    """
    source = os.fspath(path)
    if not is_remote(source) and os.path.isfile(os.path.join(source, KERAS_MEMBER)):
        source = os.path.join(source, KERAS_MEMBER)
    if not source.endswith(".keras"):
        return read_bundle(source).keras_model(custom_objects=custom_objects)
    file = local_copy(source)
    if not file.is_file():
        raise UsageError(f"There is no file {source}. Check the path.")
    return read_model(file, shown_as=source, custom_objects=custom_objects)
