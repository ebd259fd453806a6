"""Rewrites tf2onnx's graph into an equal one that is valid, and faster in ONNX Runtime."""

from __future__ import annotations

import numpy as np
import onnx

from tfrobust.segmentation.export.engines import dimensions
from tfrobust.segmentation.networks import DOUBLED_SIZE

_TO_CHANNELS_FIRST = [0, 3, 1, 2]


def rewrite(graph: onnx.GraphProto) -> None:
    """Applies every rewrite, in place. The export verifies the graph afterwards."""
    makers = {name: node for node in graph.node for name in node.output}
    for node in graph.node:
        if node.op_type == "Resize":
            _replace_withdrawn_mode(node)
            _double_by_constant(graph, node, makers)
    _drop_unused(graph)
    _scale_channels_first(graph)
    _drop_unused(graph)


def drop_added_axes(graph: onnx.GraphProto, output: onnx.ValueInfoProto, rank: int | None) -> None:
    """Takes off the leading axes of length 1 that tf2onnx leaves on an output now and then.

    It adds them to simplify a `Reshape`, and squeezes them for every reader but the graph's caller.
    """
    axes = output.type.tensor_type.shape.dim
    while rank is not None and len(axes) > rank:
        padded = f"{output.name}/{len(axes)}_axes"
        for names in [names for node in graph.node for names in (node.input, node.output)]:
            names[:] = [padded if name == output.name else name for name in names]
        first = _constant(graph, f"{padded}/first", np.zeros((), np.int64))
        graph.node.append(onnx.helper.make_node("Gather", [padded, first], [output.name]))
        del axes[0]


def _replace_withdrawn_mode(resize: onnx.NodeProto) -> None:
    """Opset 13 withdrew TensorFlow's own mode for nearest neighbours. This one picks the same."""
    options = {attribute.name: attribute for attribute in resize.attribute}
    mode = options.get("coordinate_transformation_mode")
    if mode is not None and mode.s == b"tf_half_pixel_for_nn":
        mode.s, options["nearest_mode"].s = b"half_pixel", b"round_prefer_ceil"


def _double_by_constant(
    graph: onnx.GraphProto, resize: onnx.NodeProto, makers: dict[str, onnx.NodeProto]
) -> None:
    """Gives the zoo's upsampling a constant factor, for which there is a vectorised kernel."""
    source = resize
    for kind in "Concat", "Cast", "Mul":
        source = makers.get(source.input[-1], resize)
        if source.op_type != kind:
            return
    if DOUBLED_SIZE not in source.name:
        return
    resize.input[1:] = ["", _constant(graph, f"{resize.name}/scales", np.array([1, 1, 2, 2], "f"))]
    options = {attribute.name: attribute for attribute in resize.attribute}
    if options["mode"].s == b"nearest":
        options["coordinate_transformation_mode"].s = b"asymmetric"
        options["nearest_mode"].s = b"floor"


def _scale_channels_first(graph: onnx.GraphProto) -> None:
    """Moves the first transposition before the input's scaling, which is slow on short rows."""
    constants = {tensor.name: tensor for tensor in graph.initializer}
    outputs = {value.name for value in graph.output}
    for value in graph.input:
        chain: list[onnx.NodeProto] = []
        name = value.name
        while len(dimensions(value) or ()) == 4:
            readers = [n for n in graph.node if name in n.input and n.op_type != "Shape"]
            if len(readers) != 1 or name in outputs:
                break
            [node] = readers
            if node.op_type == "Transpose" and list(node.attribute[0].ints) == _TO_CHANNELS_FIRST:
                if chain:
                    _transpose_before(graph, chain, node, constants)
                break
            factor = constants.get(node.input[-1])
            is_by_channel = (
                factor is not None and tuple(factor.dims) == (dimensions(value) or ())[3:]
            )
            if node.op_type not in ("Sub", "Mul", "Div") or not is_by_channel:
                break
            chain.append(node)
            name = node.output[0]


def _transpose_before(
    graph: onnx.GraphProto,
    chain: list[onnx.NodeProto],
    transpose: onnx.NodeProto,
    constants: dict[str, onnx.TensorProto],
) -> None:
    """Reuses the places of `chain` and `transpose`, so that the nodes stay sorted."""
    # What asks for the shape of a scaled image must still be told it with the channels last.
    scaled = {node.output[0] for node in chain}
    for node in graph.node:
        if node.op_type == "Shape" and node.input[0] in scaled:
            node.input[0] = chain[0].input[0]
    steps = [onnx.helper.make_node("Transpose", [chain[0].input[0]], [], perm=_TO_CHANNELS_FIRST)]
    for before in chain:
        factor = onnx.numpy_helper.to_array(constants[before.input[1]]).reshape(-1, 1, 1)
        operands = [before.output[0], _constant(graph, f"{before.name}/by_channel", factor)]
        steps.append(onnx.helper.make_node(before.op_type, operands, []))
    for place, step in zip([*chain, transpose], steps, strict=True):
        step.output.extend(place.output)
        place.CopyFrom(step)


def _constant(graph: onnx.GraphProto, name: str, value: np.ndarray) -> str:
    graph.initializer.append(onnx.numpy_helper.from_array(value, name))
    return name


def _drop_unused(graph: onnx.GraphProto) -> None:
    needed = {value.name for value in graph.output}
    for index in reversed(range(len(graph.node))):
        if needed.isdisjoint(graph.node[index].output):
            del graph.node[index]
        else:
            needed |= _read_by(graph.node[index])
    for index in reversed(range(len(graph.initializer))):
        if graph.initializer[index].name not in needed:
            del graph.initializer[index]


def _read_by(node: onnx.NodeProto) -> set[str]:
    """Returns the inputs of `node`, with all that the body of a loop or branch reads."""
    names = set(node.input)
    for body in (attribute.g for attribute in node.attribute):
        names.update((value.name for value in body.output), *map(_read_by, body.node))
    return names
