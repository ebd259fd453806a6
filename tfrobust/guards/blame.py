"""Finds which of a sample's files is at fault, since a decoder's error names none."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tfrobust.faults import Fault
from tfrobust.guards.keys import SampleKey
from tfrobust.guards.tf_private import Traced

_MOST_VALUES_SHOWN = 4


def input_fault(key: SampleKey, cause: str, value: Any, read: Sequence[str] = ()) -> Fault:
    """Returns the record of a sample on which a user's function failed.

    Args:
        key: The sample.
        cause: The function's error.
        value: The function's input.
        read: Files that the function reads, besides those in `key`.
    """
    paths = list(dict.fromkeys([*key.paths, *read]))
    if not paths:
        message = f"element {key.position}{_shown(value)}: {cause}"
        return Fault(code="input_error", stage="read", message=message)
    culprit = _culprit(paths, cause)
    return Fault(
        code="input_error",
        stage="decode" if "://" in culprit or os.path.isfile(culprit) else "read",
        path=culprit,
        related=tuple(path for path in paths if path != culprit),
        message=cause,
    )


def files_read(function: Traced, value: Any) -> list[str]:
    """Returns the names that `function` passes to `tf.io.read_file` when it is given `value`.

    A mask's name is often computed from its image's, so it is in no element of the pipeline.
    Only the pure operations that compute the names are run.
    """
    graph = function.function.graph
    arguments = zip(graph.inputs, function.arguments(value), strict=False)
    fed = {tensor.name: argument for tensor, argument in arguments}
    names = []
    for operation in graph.get_operations():
        if operation.type == "ReadFile":
            try:
                names += _evaluate(operation.inputs[0], fed)
            except (tf.errors.OpError, ValueError):
                continue  # Computing the name is what failed.
    return names


def _evaluate(target: tf.Tensor, fed: dict[str, tf.Tensor]) -> list[str]:
    needed: dict[str, tf.Operation] = {}
    waiting = [target.op]
    while waiting:
        operation = waiting.pop()
        if operation.name not in needed:
            needed[operation.name] = operation
            waiting += [tensor.op for tensor in operation.inputs]
    for operation in needed.values():
        unfed = operation.type == "Placeholder" and operation.outputs[0].name not in fed
        if unfed or operation.op_def.is_stateful:
            return []
    part = tf.compat.v1.GraphDef(node=[operation.node_def for operation in needed.values()])
    for node in part.node:
        node.input[:] = [name for name in node.input if not name.startswith("^")]
    used = {name: value for name, value in fed.items() if name.split(":")[0] in needed}

    def compute() -> tf.Tensor:
        inputs = {name: tf.identity(value) for name, value in used.items()}
        return tf.graph_util.import_graph_def(part, inputs, [target.name])[0]

    # Run on this thread, for the reason that `Traced.run_apart` gives.
    with tf.experimental.function_executor_type("SINGLE_THREADED_EXECUTOR"):
        return [os.fsdecode(tf.compat.v1.wrap_function(compute, [])().numpy())]


def _culprit(paths: list[str], cause: str) -> str:
    named = [path for path in paths if path in cause]
    if named:
        return max(named, key=len)
    broken = [path for path in paths if not _decodes(path)] if len(paths) > 1 else []
    return broken[0] if broken and _is_image_name(broken[0]) else paths[0]


def _is_image_name(path: str) -> bool:
    return path.lower().endswith((".png", ".jpg", ".jpeg", ".bmp", ".gif"))


def _decodes(path: str) -> bool:
    if not os.path.isfile(path):
        return "://" in path
    try:
        tf.io.decode_image(tf.io.read_file(os.fsencode(path)))
    except tf.errors.OpError:
        return False
    return True


def _shown(value: Any) -> str:
    """Returns a small element's value, to stand beside its position."""
    leaves = tf.nest.flatten(value)
    if not all(isinstance(leaf, tf.Tensor) and leaf.dtype != tf.variant for leaf in leaves):
        return ""
    if sum(leaf.shape.num_elements() for leaf in leaves) > _MOST_VALUES_SHOWN:
        return ""
    return f" ({', '.join(str(leaf.numpy())[:40] for leaf in leaves)})"
