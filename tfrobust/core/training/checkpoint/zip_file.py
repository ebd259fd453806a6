"""Nested values and arrays as bytes: a zip of one JSON document and the raw arrays."""

from __future__ import annotations

import io
import json
import zipfile
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfrobust.faults import UsageError

_DOCUMENT = "state.json"
_ARRAY = "__array__"


class CheckpointZip:
    """JSON values, arrays and tensors, nested, ready to write. Nothing is pickled or copied."""

    def __init__(self, state: Any) -> None:
        self._members: dict[str, Any] = {}
        self._members[_DOCUMENT] = json.dumps(state, default=self._set_aside).encode()

    @property
    def size(self) -> int:
        """Its length in bytes, nearly."""
        return sum(map(len, self._members.values()))

    def write(self, file: Any) -> None:
        """Writes it from start to end. Other threads run meanwhile."""
        with zipfile.ZipFile(file, "w") as archive:
            for name, content in self._members.items():
                archive.writestr(name, content)

    def _set_aside(self, value: Any) -> Any:
        if isinstance(value, np.generic):
            return value.item()
        if isinstance(value, (tf.Variable, keras.Variable)):
            value = np.asarray(value.numpy())
        if not isinstance(value, (np.ndarray, tf.Tensor, bytes)):
            raise UsageError(
                f"A {type(value).__name__} cannot be saved in a checkpoint. A callback's get_state "
                "may return JSON values and NumPy arrays, nested."
            )
        tensor: Any = tf.convert_to_tensor(value) if _is_text(value) else value
        name, dtype = f"arrays/{len(self._members)}", tf.as_dtype(tensor.dtype)
        if dtype == tf.string:
            self._members[name] = tf.io.serialize_tensor(tensor).numpy()
        else:
            self._members[name] = np.ascontiguousarray(tensor).reshape(-1).view(np.uint8).data
        return {_ARRAY: name, "dtype": dtype.name, "shape": tuple(tensor.shape)}


def to_bytes(state: Any) -> bytes:
    """Returns the archive of `state`."""
    buffer = io.BytesIO()
    CheckpointZip(state).write(buffer)
    return buffer.getvalue()


def from_bytes(data: bytes) -> Any:
    """Reverses `to_bytes`. Tuples come back as lists, and tensors as arrays."""
    with zipfile.ZipFile(io.BytesIO(data)) as archive:

        def load(value: dict[str, Any]) -> Any:
            if _ARRAY not in value:
                return value
            raw, dtype = archive.read(value[_ARRAY]), tf.as_dtype(value["dtype"])
            if dtype == tf.string:
                return tf.io.parse_tensor(raw, dtype).numpy()
            return np.frombuffer(raw, dtype.as_numpy_dtype).reshape(value["shape"]).copy()

        return json.loads(archive.read(_DOCUMENT), object_hook=load)


def _is_text(value: Any) -> bool:
    return isinstance(value, bytes) or tf.as_dtype(value.dtype) == tf.string
