"""Answers questions about a user's function by looking at the graph that tf.data traced."""

from __future__ import annotations

import os
import re
from typing import Any

import tensorflow as tf

from tfrobust.core.guards.tf_private import Traced

# Operations that cannot fail: `_UNARY` never, `_BINARY` if one operand is a scalar, and
# `_BINARY` and `_SHAPING` if all shapes are known.
_UNARY = frozenset(
    ["Abs", "Cast", "Const", "Identity", "Neg", "NoOp", "Placeholder", "Sqrt", "Square"]
)
_BINARY = frozenset(["AddV2", "Maximum", "Minimum", "Mul", "RealDiv", "Sub"])
_SHAPING = frozenset(["ExpandDims", "OneHot", "Pack", "Reshape", "Squeeze"])
_STATEFUL_BUT_PURE = frozenset({"Assert", "ReadFile"})
DRAWS, CALLS_PYTHON = "draws random numbers", "calls Python"
_FAILED_NODE = re.compile(r"\{\{node ([^}]+)\}\}")


def is_infallible(function: Traced) -> bool:
    """Returns whether `function` is plain arithmetic, which cannot raise on any sample."""

    def is_safe(operation: tf.Operation) -> bool:
        if operation.type == "RealDiv" and operation.outputs[0].dtype.is_integer:
            return False
        if operation.type in _BINARY and any(each.shape.rank == 0 for each in operation.inputs):
            return True
        is_known = all(each.shape.is_fully_defined() for each in operation.outputs)
        return operation.type in _UNARY or (operation.type in _BINARY | _SHAPING and is_known)

    return all(map(is_safe, function.function.graph.get_operations()))


def is_stateful(function: Traced) -> bool:
    """Returns whether the result of `function` may depend on the order of its calls."""
    return any(
        operation.op_def.is_stateful and operation.type not in _STATEFUL_BUT_PURE
        for operation in function.function.graph.get_operations()
    )


def reads_files(function: Traced) -> bool:
    """Returns whether `function` may open a file."""
    return any(re.search("ReadFile|PyFunc|IO>|Dataset", node.op) for node in function.nodes)


def states_of(function: Traced) -> list[str]:
    """Lists the ways in which the results of `function` may depend on its earlier calls."""
    graph = function.function.graph
    nodes = [each.node_def for each in _needed_for([output.op for output in graph.outputs])]
    nodes += function.nodes[len(graph.get_operations()) :]  # Those of the functions that it calls.
    kinds = {node.op for node in nodes}
    assigns = any(node.op.startswith("Assign") for node in function.nodes)
    found = {
        CALLS_PYTHON: kinds & {"PyFunc", "EagerPyFunc"},
        DRAWS: any(map(_seeds, nodes)),
        "changes a variable": assigns and "ReadVariableOp" in kinds,
    }
    return [state for state, is_found in found.items() if is_found]


def is_unseeded(function: Traced) -> bool:
    """Returns whether `function` draws random numbers without a seed."""
    return (0, 0) in map(_seeds, function.nodes)


def _seeds(node: Any) -> tuple[int, int] | None:
    if "seed2" not in node.attr:
        return None
    return node.attr["seed"].i, node.attr["seed2"].i


def are_alike(one: Traced, other: Traced) -> bool:
    """Returns whether two traces have the same operations, constants and captured values."""

    def summary(function: Traced) -> tuple[Any, ...]:
        nodes = function.nodes
        constants = (node.attr["value"].SerializeToString() for node in nodes if node.op == "Const")
        captured = map(id, function.function.captured_inputs)
        return sorted(node.op for node in nodes), sorted(constants), sorted(captured)

    return summary(one) == summary(other)


def can_run_inline(function: Traced) -> bool:
    """Returns whether `inline_map` can run `function`: it has no branch, and uses the CPU."""
    devices = [each.device for each in (*function.nodes, *function.function.captured_inputs)]
    return all(not device or device.endswith("CPU:0") for device in devices) and not any(
        "_lower_using_switch_merge" in node.attr or node.op == "Switch" for node in function.nodes
    )


def files_read(function: Traced, value: Any, error: Exception | None = None) -> list[str]:
    """Returns the paths that `function` passes to `tf.io.read_file` when it is given `value`.

    A mask's path is often computed from its image's, so no element of the pipeline holds it. Only
    the stateless operations that compute the paths are run. With `error`, the result has only the
    files that the failed operation depends on.
    """
    graph = function.function.graph
    operations = graph.get_operations()
    if error is not None:
        failed = _FAILED_NODE.findall(str(error))
        operations = _needed_for([each for each in operations if each.name in failed])
    arguments = zip(graph.inputs, function.arguments(value), strict=False)
    fed = {tensor.name: argument for tensor, argument in arguments}
    names = []
    for operation in operations:
        if operation.type == "ReadFile":
            try:
                names += _evaluate(operation.inputs[0], fed)
            except (tf.errors.OpError, ValueError):
                continue  # Computing the name is what failed.
    return names


def _needed_for(operations: list[tf.Operation]) -> list[tf.Operation]:
    needed: dict[str, tf.Operation] = {}
    while operations:
        operation = operations.pop()
        if operation.name not in needed:
            needed[operation.name] = operation
            operations += [tensor.op for tensor in operation.inputs]
    return list(needed.values())


def _evaluate(target: tf.Tensor, fed: dict[str, tf.Tensor]) -> list[str]:
    needed = _needed_for([target.op])
    given = [each.outputs[0].name for each in needed if each.type == "Placeholder"]
    if any(each.op_def.is_stateful for each in needed) or not fed.keys() >= set(given):
        return []
    part = tf.compat.v1.GraphDef(node=[operation.node_def for operation in needed])
    for node in part.node:
        node.input[:] = [name for name in node.input if not name.startswith("^")]

    def compute() -> tf.Tensor:
        inputs = {name: tf.identity(fed[name]) for name in given}
        return tf.graph_util.import_graph_def(part, inputs, [target.name])[0]

    # Run on this thread, for the reason that `Traced.run_on_own_thread` gives.
    with tf.experimental.function_executor_type("SINGLE_THREADED_EXECUTOR"):
        return [os.fsdecode(tf.compat.v1.wrap_function(compute, [])().numpy())]
