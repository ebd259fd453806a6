"""A try/except around a plain Python function, inside tf.data."""

from __future__ import annotations

import dataclasses
import itertools
import os
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from tfrobust.faults import FaultError, UsageError
from tfrobust.guards.blame import input_fault
from tfrobust.guards.causes import cause_of, is_bug
from tfrobust.guards.keys import SampleKey, paths_of
from tfrobust.guards.ledger import Finding, Ledger, encode
from tfrobust.guards.shutdown import before_exit
from tfrobust.guards.stream import Stream, box, contents, empty_box, flatten, is_full, pack
from tfrobust.liveness import watch

_ELEMENTS_PROBED = 100
_RESULTS_COMPARED = 5


def _as_text(value: Any) -> Any:
    return os.fsdecode(value) if isinstance(value, bytes) else value


def _as_numpy(value: Any) -> Any:
    return value


# Strings as `str`; then as `tf.numpy_function` passes them; then as `tf.py_function` does.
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

    def _argument(self, leaf: Any) -> Any:
        if isinstance(leaf, tf.Tensor):
            leaf = leaf.numpy()
        elif isinstance(leaf, np.ndarray) and leaf.ndim == 0:
            leaf = leaf[()]
        return self.convention(leaf) if isinstance(leaf, (np.ndarray, np.generic, bytes)) else leaf


def probe(
    dataset: tf.data.Dataset, function: Callable[..., Any], parallel_calls: int | None
) -> PythonFunction:
    """Learns how to call `function`, and what it usually returns, from the first elements.

    Raises:
        UsageError: If it takes none of the first hundred.
    """
    first_error, specs, conventions = None, [], _CONVENTIONS
    for value in itertools.islice(dataset, _ELEMENTS_PROBED):
        for convention in conventions:
            try:
                with watch.reading(_paths_in(value)):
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
    cause = cause_of(first_error) if first_error else "the data set is empty"
    raise UsageError(
        f"guarded_map could not run the function on any of the first elements: {cause}"
    ) from first_error


def guard_python(stream: Stream, function: PythonFunction, ledger: Ledger) -> Stream:
    """Maps `function` over `stream`. Where it raises, the box is emptied."""
    specs = flatten(function.output_spec)
    blanks = [np.zeros(0, spec.dtype.as_numpy_dtype) for spec in specs]

    def checked(value: Any) -> list[np.ndarray]:
        return _outputs(function(value), function)

    @before_exit()
    def call(key: np.ndarray, *parts: np.ndarray) -> list[Any]:
        samples = tuple(SampleKey.parse(list(row)) for row in np.atleast_2d(key))
        value = tf.nest.pack_sequence_as(stream.spec, parts, expand_composites=True)
        outputs, findings = try_sample(checked, value, samples, ledger)
        return [np.bool_(outputs is not None), findings, *(outputs or blanks)]

    def attempt(key: tf.Tensor, findings: tf.Tensor, boxed: tf.Tensor) -> tuple[tf.Tensor, ...]:
        def run() -> tuple[tf.Tensor, tf.Tensor]:
            types = [tf.bool, tf.string, *(spec.dtype for spec in specs)]
            passed, found, *outputs = tf.numpy_function(
                call, [key, *contents(boxed, stream.spec)], types
            )
            result = tf.cond(
                tf.reshape(passed, []), lambda: box(pack(function.output_spec, outputs)), empty_box
            )
            return findings + tf.reshape(found, []), result

        return key, *tf.cond(is_full(boxed), run, lambda: (findings, empty_box()))

    calls = function.parallel_calls
    elements = stream.elements.map(attempt, calls, deterministic=None if calls is None else True)
    return dataclasses.replace(stream, elements=elements, spec=function.output_spec, guarded=True)


def try_sample(
    function: Callable[[Any], Any], value: Any, samples: tuple[SampleKey, ...], ledger: Ledger
) -> tuple[Any, bytes]:
    """Returns what `function` makes of `value`, and no findings; or else `None` and the fault."""
    paths = paths_of(samples)
    try:
        with watch.reading(paths):
            return function(value), b""
    except FaultError as error:
        fault = error.fault
    except BaseException as error:
        if is_bug(error) or not isinstance(error, Exception):
            ledger.halt(error)
        shown = [tf.convert_to_tensor(part) for part in flatten(value)]
        fault = input_fault(SampleKey(samples[0].position, paths), cause_of(error), shown)
    return None, encode([Finding(fault, samples)])


def _outputs(result: Any, function: PythonFunction) -> list[np.ndarray]:
    """Returns the flat arrays of a result. One that does not fit the spec is a fault."""
    leaves = _leaves(result, function.output_spec)
    arrays = []
    for leaf, spec in zip(leaves, flatten(function.output_spec), strict=True):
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


def _leaves(result: Any, spec: Any) -> list[Any]:
    if isinstance(spec, dict):
        return [leaf for name in sorted(spec) for leaf in _leaves(result[name], spec[name])]
    if isinstance(spec, tuple):
        return [leaf for pair in zip(result, spec, strict=True) for leaf in _leaves(*pair)]
    return [result]


def _as_element(result: Any) -> Any:
    """Returns a result as tf.data would hold it: a list of arrays is a tuple, others a tensor."""
    if isinstance(result, dict):
        return {name: _as_element(value) for name, value in result.items()}
    if isinstance(result, tuple) or (isinstance(result, list) and any(map(_is_array, result))):
        return tuple(_as_element(value) for value in result)
    return tf.convert_to_tensor(result if isinstance(result, _NATIVE) else np.asarray(result))


_NATIVE = (str, bytes, float, list)


def _is_array(value: Any) -> bool:
    return isinstance(value, (np.ndarray, tf.Tensor))


def _open_spec(tensor: tf.Tensor) -> tf.TensorSpec:
    """Returns a spec that leaves sizes open, but for an image's channels, which layers need."""
    shape = [None] * tensor.shape.rank
    if tensor.shape.rank >= 3:
        shape[-1] = tensor.shape[-1]
    return tf.TensorSpec(shape, tensor.dtype)


def _paths_in(value: Any) -> tuple[str, ...]:
    leaves = (leaf.numpy() for leaf in tf.nest.flatten(value) if isinstance(leaf, tf.Tensor))
    return SampleKey.parse([b"0", *(leaf for leaf in leaves if isinstance(leaf, bytes))]).paths
