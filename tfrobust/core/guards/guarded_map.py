"""`guarded_map`: a `Dataset.map` that drops and records the elements on which it fails."""

from __future__ import annotations

import contextlib
import os
import weakref
from collections.abc import Callable
from typing import Any, TypeAlias

import tensorflow as tf

from tfrobust.core.guards import native_log
from tfrobust.core.guards.causes import BUGS
from tfrobust.core.guards.fault_relay import FaultRelay
from tfrobust.core.guards.python_function import PythonFunction, probe
from tfrobust.core.guards.tf_private import Traced
from tfrobust.core.guards.tfdata.pipeline_ops import PipelineOp, describe, labelled
from tfrobust.core.guards.tfdata.rewriter import for_probing, standalone_guard
from tfrobust.faults import FaultLog, FaultPolicy, as_fault_log

Dataset: TypeAlias = tf.data.Dataset


def guarded_map(
    dataset: Dataset,
    fn: Callable[..., Any],
    *,
    fault_log: FaultLog | str | os.PathLike[str] | None = None,
    output_signature: Any = None,
    num_parallel_calls: int | None = None,
    policy: FaultPolicy | None = None,
) -> Dataset:
    """Maps `fn` over `dataset`, and drops and records each element on which it fails.

    ```python
    log = FaultLog()
    images = guarded_map(paths, lambda path: tf.io.decode_png(tf.io.read_file(path)), fault_log=log)
    ```

    `fn` is traced as `Dataset.map` would trace it. If it needs real values, it runs as plain
    Python instead, with NumPy values and with strings as `str`. What it returns is then learnt by
    calling it on the first elements, unless `output_signature` is given.

    Order is kept. Zip images and masks before this step, not after. `fit_robust` keeps two
    guarded sides of a zip in step; any other reader gets an error when a sample fails on one.

    Args:
        dataset: The elements. Tuples are unpacked into arguments.
        fn: A graph function or a plain Python function.
        fault_log: A `FaultLog` or a path. `fit_robust` sees the faults without it.
        output_signature: The nested `tf.TensorSpec` of a plain Python function's result.
        num_parallel_calls: As for `Dataset.map`.
        policy: The limits outside `fit_robust`. By default, only 100 failures in a row.
    """
    function: Traced | PythonFunction | None
    if output_signature is not None:
        function = PythonFunction(fn, output_signature, num_parallel_calls)
    else:
        traced = _trace(dataset, fn, num_parallel_calls)
        function = traced or probe(for_probing(dataset), fn, num_parallel_calls)
    relay = FaultRelay(policy, as_fault_log(fault_log))
    op = PipelineOp("guard", (dataset,), settings={"function": function, "relay": relay})
    guarded = labelled(standalone_guard(dataset, function, relay), op)
    if isinstance(function, Traced):
        quiet = contextlib.ExitStack()
        quiet.enter_context(native_log.filtered())
        weakref.finalize(guarded, quiet.close)
    return guarded


def _trace(dataset: Dataset, fn: Callable[..., Any], calls: int | None) -> Traced | None:
    try:
        mapped = dataset.map(fn, num_parallel_calls=calls)
    except NotImplementedError:  # NumPy was given a symbolic tensor.
        return None
    except BUGS:
        raise
    except Exception:  # It needs real values, or is broken, which `probe` then reports.
        return None
    traced = describe(mapped).function
    # If the graph ignores its input, the function used something like `str(tensor)`.
    if traced and any(tensor.consumers() for tensor in traced.function.graph.inputs):
        return traced
    return None
