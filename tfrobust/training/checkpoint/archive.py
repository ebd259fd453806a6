"""Nested values and arrays as bytes: a zip of one JSON document and the raw arrays."""

from __future__ import annotations

import io
import json
import zipfile
from typing import Any

import numpy as np
import tensorflow as tf

_DOCUMENT = "state.json"
_ARRAY = "__array__"


def to_bytes(state: Any) -> bytes:
    """Returns JSON values and arrays, nested, as a zip file. Nothing is pickled."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:

        def store(value: Any) -> Any:
            if isinstance(value, np.generic):
                return value.item()
            value = value.numpy() if tf.is_tensor(value) and value.dtype == tf.string else value
            array = np.asarray(value, dtype=object if isinstance(value, bytes) else None)
            name = f"arrays/{len(archive.filelist)}"
            dtype = tf.as_dtype(array.dtype)
            if dtype == tf.string:
                archive.writestr(name, tf.io.serialize_tensor(array).numpy())
            else:
                archive.writestr(name, array.tobytes())
            return {_ARRAY: name, "dtype": dtype.name, "shape": array.shape}

        archive.writestr(_DOCUMENT, json.dumps(state, default=store))
    return buffer.getvalue()


def from_bytes(data: bytes) -> Any:
    """Reverses `to_bytes`. Tuples come back as lists."""
    with zipfile.ZipFile(io.BytesIO(data)) as archive:

        def load(value: dict[str, Any]) -> Any:
            if _ARRAY not in value:
                return value
            raw, dtype = archive.read(value[_ARRAY]), tf.as_dtype(value["dtype"])
            if dtype == tf.string:
                return tf.io.parse_tensor(raw, dtype).numpy()
            return np.frombuffer(raw, dtype.as_numpy_dtype).reshape(value["shape"]).copy()

        return json.loads(archive.read(_DOCUMENT), object_hook=load)
