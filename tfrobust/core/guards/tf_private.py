"""Every private TensorFlow name that we use, except those in `tfdata/pipeline_ops.py`."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import tensorflow as tf
from tensorflow.python.data.ops import iterator_ops, map_op, structured_function, zip_op
from tensorflow.python.data.util import structure
from tensorflow.python.framework import config
from tensorflow.python.lib.io import tf_record
from tensorflow.python.ops import resource_variable_ops

Dataset: TypeAlias = tf.data.Dataset


@dataclasses.dataclass(frozen=True)
class Traced:
    """A user's function as tf.data traced it. Calling it does not trace it again."""

    function: Any
    input_spec: Any
    output_spec: Any
    parallel_calls: int | None = None

    def __call__(self, value: Any) -> Any:
        outputs = self.function(*self.arguments(value))
        return structure.from_compatible_tensor_list(self.output_spec, list(outputs))

    def run_on_own_thread(self, value: Any, captured: Sequence[tf.Tensor]) -> Any:
        """Calls the function now on a new thread. `captured` has the values that it captured.

        The caller may be on one of the few threads that run graphs. If it waited for another of
        those, two faults at once could deadlock the pipeline.
        """
        arguments = self.arguments(value)
        flat = structure.get_flat_tensor_specs(self.output_spec)
        variant = tf.raw_ops.MapDataset(
            input_dataset=tf.data.experimental.to_variant(Dataset.from_tensors(tuple(arguments))),
            other_arguments=captured,
            f=self.function,
            output_types=[spec.dtype for spec in flat],
            output_shapes=[tf.TensorShape(None)] * len(flat),
            preserve_cardinality=True,
        )
        vague = tuple(tf.TensorSpec(None, spec.dtype) for spec in flat)
        options = tf.data.Options()
        options.threading.private_threadpool_size = 1
        options.autotune.enabled = False
        options.experimental_optimization.apply_default_optimizations = False
        outputs = next(
            iter(tf.data.experimental.from_variant(variant, vague).with_options(options))
        )
        return structure.from_compatible_tensor_list(_shapeless(self.output_spec), list(outputs))

    @functools.cached_property
    def nodes(self) -> list[Any]:
        """The `NodeDef` of each operation, those of the functions that it calls included."""
        graph = self.function.graph.as_graph_def()
        return [*graph.node, *(node for each in graph.library.function for node in each.node_def)]

    def arguments(self, value: Any) -> list[tf.Tensor]:
        """Returns `value` as the flat inputs of the function's graph."""
        return structure.to_tensor_list(_shapeless(self.input_spec), value)


def _shapeless(spec: Any) -> Any:
    """Removes the shapes from a spec, since a bad sample may break one set with `set_shape`."""
    return tf.nest.map_structure(
        lambda leaf: tf.TensorSpec(None, leaf.dtype) if type(leaf) is tf.TensorSpec else leaf, spec
    )


def traced(function: Callable[[Any], Any], spec: Any) -> Traced:
    """Traces a function of one element as `Dataset.map` would, but passes a tuple whole."""
    is_tuple = type(spec) is tuple
    whole = tf.autograph.experimental.do_not_convert(
        lambda *parts: function(parts if is_tuple else parts[0])
    )
    wrapper = structured_function.StructuredFunctionWrapper(whole, "map", input_structure=spec)
    return Traced(wrapper.function, spec, wrapper.output_structure)


def inline_map(dataset: Dataset, function: Callable[..., Any]) -> Dataset:
    """Maps on the reader's thread, which saves some 30 microseconds for each element.

    The function must stay on one device, and may branch only with `inline_cond`.
    """
    function = tf.autograph.experimental.do_not_convert(function)
    return map_op._MapDataset(dataset, function, use_inter_op_parallelism=False)


def inline_cond(condition: tf.Tensor, yes: Callable[[], Any], no: Callable[[], Any]) -> Any:
    """Returns `tf.cond(condition, yes, no)`, in a form that works inside `inline_map`."""
    with tf.experimental.function_executor_type("SINGLE_THREADED_EXECUTOR"):
        return tf.cond(condition, yes, no)


def reader_of(dataset: Dataset) -> Callable[[], Any]:
    """Returns a function that reads the next element, much faster than `next(iterator)`.

    It raises `OutOfRangeError` at the end.
    """
    iterator, spec = iter(dataset), dataset.element_spec
    leaves = tf.nest.flatten(spec)
    if not all(type(leaf) is tf.TensorSpec for leaf in leaves):
        return iterator.get_next
    types, shapes = [leaf.dtype for leaf in leaves], [None] * len(leaves)
    build = _builder(tf.nest.pack_sequence_as(spec, range(len(leaves))))
    return lambda: build(
        tf.raw_ops.IteratorGetNext(
            iterator=iterator._iterator_resource, output_types=types, output_shapes=shapes
        )
    )


def _builder(places: Any) -> Callable[[list[tf.Tensor]], Any]:
    """Returns a function that nests a flat list like `places`. It is faster than `tf.nest`."""
    if isinstance(places, int):
        return lambda flat: flat[places]
    if type(places) is tuple:
        parts = list(map(_builder, places))
        return lambda flat: tuple([part(flat) for part in parts])
    order = tf.nest.flatten(places)
    return lambda flat: tf.nest.pack_sequence_as(places, [flat[place] for place in order])


@functools.cache
def watch_pipelines() -> Callable[[], tuple[list[Dataset], list[Dataset]]]:
    """Starts to track iterators and zips. Returns a function that lists the live ones.

    That function returns the data sets that are being iterated, and the zips. TensorFlow has no
    hook for this, so the two constructors are wrapped. They work as before.
    """
    iterators, zips = _instances(iterator_ops.OwnedIterator), _instances(zip_op._ZipDataset)
    return lambda: ([each._dataset for each in iterators() if hasattr(each, "_dataset")], zips())


def _instances(kind: Any) -> Callable[[], list[Any]]:
    made, construct = weakref.WeakValueDictionary[int, Any](), kind.__init__

    @functools.wraps(construct)
    def noting(self: Any, *arguments: Any, **keywords: Any) -> None:
        construct(self, *arguments, **keywords)
        made[id(self)] = self

    kind.__init__ = noting
    return lambda: [each for ref in made.valuerefs() if (each := ref()) is not None]


def seed_generator(shuffle: Dataset) -> tf.Tensor:
    """Returns a shuffle's seed generator, with which a copy of it draws the same order."""
    ignore = tf.data.experimental.ExternalStatePolicy.IGNORE
    stored = shuffle._as_serialized_graph(external_state_policy=ignore).numpy()
    nodes = {node.name: node for node in tf.compat.v1.GraphDef.FromString(stored).node}
    last = nodes[next(node for node in nodes.values() if node.op == "_Retval").input[0]]
    handle = nodes[last.input[-1]].attr["value"].tensor.SerializeToString()
    return tf.io.parse_tensor(handle, tf.resource)


def record_reader(path: str) -> Any:
    """Opens a TFRecord file, whose `read(offset)` gives a record and the offset of the next."""
    return tf_record.tf_record_random_reader(path)


def flat_specs(spec: Any) -> list[tf.TensorSpec]:
    """Returns the specs of the flat tensors in which tf.data holds an element."""
    return structure.get_flat_tensor_specs(spec)


def ops_are_deterministic() -> bool:
    """Returns whether `enable_op_determinism` has been called."""
    return bool(config.is_op_determinism_enabled())


def call_flat(function: Any, tensors: list[tf.Tensor]) -> Any:
    """Calls a concrete function of plain tensors, without checking each against its signature."""
    return function._call_flat(tensors, function.captured_inputs)


@contextlib.contextmanager
def strictly_after(operations: Sequence[tf.Operation]) -> Iterator[None]:
    """Makes every operation that is traced in the block wait for `operations`.

    `tf.control_dependencies` leaves the edge off an operation with an input from inside the block.
    If that is a call, it is inlined, and the parts of it that do not use that input then run early.
    """
    if tf.executing_eagerly():
        yield
        return
    graph = tf.compat.v1.get_default_graph()
    count = len(graph.get_operations())
    yield
    for operation in graph.get_operations()[count:]:
        if operation.type != "Placeholder":
            operation._add_control_inputs(operations)


def after_all_so_far() -> contextlib.AbstractContextManager[None]:
    """Makes every operation that is traced in the block wait for each one that acts before it."""
    operations = tf.compat.v1.get_default_graph().get_operations()
    acting = [each for each in operations if each._is_stateful or each.type.endswith("Call")]
    ends = [
        each for each in operations if each.inputs and not any(t.consumers() for t in each.outputs)
    ]
    return strictly_after([tf.group(*acting, *ends)])


def read_all(variables: Sequence[tf.Variable]) -> list[tf.Tensor]:
    """Returns the values of variables that lie on one device. Traced, that is one operation."""
    if tf.executing_eagerly() or not variables:
        return [each.read_value() for each in variables]
    dtypes, graph = [each.dtype for each in variables], tf.compat.v1.get_default_graph()
    listed = tf.compat.v1.AttrValue.ListValue(type=[each.as_datatype_enum for each in dtypes])
    attributes = {"N": {"i": len(dtypes)}, "dtypes": {"list": listed}}
    values = graph.create_op(
        "_ReadVariablesOp",
        [graph.capture(each.handle) for each in variables],
        dtypes,
        name="read_all",
        attrs={name: tf.compat.v1.AttrValue(**value) for name, value in attributes.items()},
    ).outputs
    for value, variable in zip(values, variables, strict=True):
        value.set_shape(variable.shape)
    return list(values)


def local_variable(like: tf.Variable | tf.Tensor) -> tf.Variable:
    """Returns a copy of a variable on the same device. No strategy distributes the copy."""
    with tf.init_scope(), tf.device(like.device):
        return resource_variable_ops.ResourceVariable(
            tf.identity(like), shape=like.shape, trainable=False
        )
