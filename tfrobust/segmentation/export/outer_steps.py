"""Joins the preparation of images to a network's graph, and takes it off to predict in tiles."""

from __future__ import annotations

import json

import onnx

from tfrobust.segmentation.predict.preparation import Preparation

METADATA_KEY = "preparation"
NETWORK_INPUT, NETWORK_OUTPUT = "prepared_image", "network_logits"

_OUTER = "outer_step_"


def join(network: onnx.GraphProto, before: onnx.GraphProto, after: onnx.GraphProto) -> None:
    """Extends `network` by two graphs, whose inputs and outputs are named to meet its own."""
    for number, graph in enumerate((before, after)):
        prefix, ends = f"{_OUTER}{number}/", {each.name for each in (*graph.input, *graph.output)}
        for node in graph.node:
            node.name = prefix + node.name
            for names in node.input, node.output:
                names[:] = [prefix + name if name and name not in ends else name for name in names]
        for tensor in graph.initializer:
            tensor.name = prefix + tensor.name
        network.initializer.extend(graph.initializer)
    for position, node in enumerate(before.node):
        network.node.insert(position, node)
    network.node.extend(after.node)
    network.input[0].CopyFrom(before.input[0])
    network.output[0].CopyFrom(after.output[0])


def split(model: onnx.ModelProto) -> tuple[onnx.ModelProto, Preparation]:
    """Returns the network alone, and what was joined to it. `model` is not changed."""
    metadata = {each.key: each.value for each in model.metadata_props}
    if METADATA_KEY not in metadata or not _is_as_joined(model.graph):
        return model, Preparation()
    network = onnx.ModelProto()
    network.CopyFrom(model)
    graph = network.graph
    for parts in graph.node, graph.initializer:
        for position in reversed(range(len(parts))):
            if parts[position].name.startswith(_OUTER):
                del parts[position]
    graph.input[0].name, graph.output[0].name = NETWORK_INPUT, NETWORK_OUTPUT
    for axis in graph.output[0].type.tensor_type.shape.dim[1:3]:
        axis.ClearField("dim_param")  # The network's own logits may be coarser than its input.
    return network, Preparation.from_dict(json.loads(metadata[METADATA_KEY]))


def rejoin(network: onnx.GraphProto, whole: onnx.GraphProto) -> None:
    """Puts the outer steps of `whole` around a network that `split` took from it."""
    before = [node for node in whole.node if node.name.startswith(f"{_OUTER}0/")]
    for position, node in enumerate(before):
        network.node.insert(position, node)
    network.node.extend(node for node in whole.node if node.name.startswith(f"{_OUTER}1/"))
    network.initializer.extend(each for each in whole.initializer if each.name.startswith(_OUTER))
    network.input[0].CopyFrom(whole.input[0])
    network.output[0].CopyFrom(whole.output[0])


def _is_as_joined(graph: onnx.GraphProto) -> bool:
    """Another tool may have rewritten the graph, and kept the metadata."""
    outer = [node for node in graph.node if node.name.startswith(_OUTER)]
    made = {name for node in outer for name in node.output}
    taken = {name for node in graph.node if not node.name.startswith(_OUTER) for name in node.input}
    return made & taken == {NETWORK_INPUT} and graph.output[0].name in made
