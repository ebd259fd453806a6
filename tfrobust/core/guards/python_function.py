"""Calls a plain Python function that loads a sample, with a try/except around it."""

from __future__ import annotations

import dataclasses
import itertools
import os
import traceback
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import tensorflow as tf

from tfrobust.core.guards.causes import explained, is_bug
from tfrobust.core.guards.fault_relay import FaultRelay, PendingFault
from tfrobust.core.guards.file_at_fault import input_fault
from tfrobust.core.guards.tfdata.keys import files_named
from tfrobust.core.liveness import watch
from tfrobust.faults import FaultError, SampleId, UsageError

_ELEMENTS_PROBED = 100
_RESULTS_COMPARED = 5


def _as_text(value: Any) -> Any:
    return os.fsdecode(value) if isinstance(value, bytes) else value


def _as_numpy(value: Any) -> Any:
    return value


# The ways to pass arguments, in the order tried: with strings as `str`, as `tf.numpy_function`
# does, and as `tf.py_function` does.
_CONVENTIONS = [_as_text, _as_numpy, tf.convert_to_tensor]


@dataclasses.dataclass(frozen=True)
class PythonFunction:
    """A user's function, what it returns, and how its arguments are passed."""

    function: Callable[..., Any]
    output_spec: Any
    parallel_calls: int | None
    convention: Callable[[Any], Any] = _as_text

    def __call__(self, value: Any) -> Any:
        value = tf.nest.map_structure(self._argument, value)
        return self.function(*value) if type(value) is tuple else self.function(value)

    def arrays(self, value: Any) -> list[np.ndarray]:
        """Calls the function, and returns its flat arrays. Raises if they break the spec."""
        return _arrays_of(self(value), self.output_spec)

    def _argument(self, leaf: Any) -> Any:
        if isinstance(leaf, tf.Tensor):
            leaf = leaf.numpy()
        elif isinstance(leaf, np.ndarray) and leaf.ndim == 0:
            leaf = leaf[()]
        return self.convention(leaf) if isinstance(leaf, (np.ndarray, np.generic, bytes)) else leaf


def probe(
    dataset: tf.data.Dataset, function: Callable[..., Any], parallel_calls: int | None
) -> PythonFunction:
    """Calls `function` on the first elements, to learn its argument types and its output spec.

    Raises:
        UsageError: If it fails on all of the first hundred.
    """
    first_error, specs, conventions = None, [], _CONVENTIONS
    for value in itertools.islice(dataset, _ELEMENTS_PROBED):
        for convention in conventions:
            try:
                with watch.reading(files_named(tf.nest.flatten(value))):
                    result = PythonFunction(function, None, None, convention)(value)
                specs.append(tf.nest.map_structure(_open_spec, _as_element(result)))
            except Exception as error:
                if is_bug(error):
                    raise
                first_error = first_error or error
            else:
                conventions = [convention]
                break
        if len(specs) == _RESULTS_COMPARED:
            break
    if specs:
        return PythonFunction(function, max(specs, key=specs.count), parallel_calls, conventions[0])
    cause = explained(first_error) if first_error else "the data set is empty"
    raise UsageError(
        f"guarded_map could not run the function on any of the first elements: {cause}"
    ) from first_error


def try_sample(
    function: Callable[[Any], Any],
    value: Any,
    sample: SampleId,
    relay: FaultRelay,
    *,
    others: Iterable[SampleId] = (),
    opens_files: bool = True,
) -> Any:
    """Returns `function(value)`, or a `PendingFault` if that raises. A bug is raised again.

    Args:
        function: The loading function.
        value: Its input.
        sample: The identity of that input.
        relay: Waits for storage that has gone away.
        others: As for `input_fault`.
        opens_files: Whether the function opens the files of `sample`. If so, the supervisor is told
            of them, so that it can blame them for a crash.
    """

    def read() -> Any:
        with watch.reading(sample.files if opens_files else ()):
            return function(value)

    try:
        return relay.outages.read(read, remember=True)
    except FaultError as error:
        return PendingFault(error.fault)
    except Exception as error:
        if is_bug(error):
            raise
        fault = input_fault(sample, error, value, function=function, others=others)
        traceback.clear_frames(error.__traceback__)  # Frees the arrays that those frames hold.
        return PendingFault(fault, error=error)


def _arrays_of(result: Any, signature: Any) -> list[np.ndarray]:
    arrays = []
    for leaf, spec in zip(parts_of(result, signature), tf.nest.flatten(signature), strict=True):
        if leaf is None:
            raise ValueError("the function returned None")
        if spec.dtype == tf.string:
            array = np.asarray(tf.convert_to_tensor(leaf, tf.string).numpy(), dtype=object)
        else:
            given = np.asarray(leaf)
            array = given.astype(spec.dtype.as_numpy_dtype, copy=False)
            if array is not given and not spec.dtype.is_floating and (array != given).any():
                raise ValueError(f"{given.dtype} values do not fit in {spec.dtype.name}")
        if not spec.shape.is_compatible_with(array.shape):
            raise ValueError(f"the result has shape {array.shape}, and {spec.shape} is expected")
        arrays.append(array)
    return arrays


def parts_of(result: Any, spec: Any) -> list[Any]:
    """Flattens `result` as far as `spec` is nested, in the order of tf.data."""
    if isinstance(spec, dict):
        return [leaf for name in sorted(spec) for leaf in parts_of(result[name], spec[name])]
    if isinstance(spec, tuple):
        return [leaf for pair in zip(result, spec, strict=True) for leaf in parts_of(*pair)]
    return [result]


def _as_element(result: Any) -> Any:
    """Converts a result as tf.data would: a list of arrays to a tuple, other lists to tensors."""
    if isinstance(result, dict):
        return {name: _as_element(value) for name, value in result.items()}
    if isinstance(result, tuple) or (isinstance(result, list) and any(map(_is_array, result))):
        return tuple(_as_element(value) for value in result)
    return tf.convert_to_tensor(result if isinstance(result, _NATIVE) else np.asarray(result))


_NATIVE = (str, bytes, float, list)


def _is_array(value: Any) -> bool:
    return isinstance(value, (np.ndarray, tf.Tensor))


def _open_spec(tensor: tf.Tensor) -> tf.TensorSpec:
    """Returns a spec with unknown sizes, except for an image's channels, which layers need."""
    shape = [None] * tensor.shape.rank
    if tensor.shape.rank >= 3:
        shape[-1] = tensor.shape[-1]
    return tf.TensorSpec(shape, tensor.dtype)
