"""Names the open axes of an ONNX graph, which the converter only numbers."""

from __future__ import annotations

from collections.abc import Sequence

import onnx

Shapes = Sequence[tuple[int, ...]]

_CHANNELS_LAST = ("batch", "height", "width", "channels")
_CHANNELS_FIRST = ("batch", "channels", "height", "width")


def name_axes(graph: onnx.GraphProto, trials: Sequence[tuple[Shapes, Shapes]]) -> None:
    """Names each open axis of the inputs and the outputs.

    In ONNX, axes of one name have one length. So an output's axis takes the name of an input's
    only if the two were equal in all `trials`, which are the shapes of inputs and of their outputs.
    """
    known: dict[tuple[int, ...], str] = {}
    for number, value in enumerate(graph.input):
        for axis, (dimension, name) in _open_axes(value).items():
            is_shared = axis == 0 or len(graph.input) == 1
            dimension.dim_param = name if is_shared else f"{value.name}_{name}"
            lengths = tuple(inputs[number][axis] for inputs, _ in trials)
            known[lengths] = "" if axis and lengths in known else dimension.dim_param
    for number, value in enumerate(graph.output):
        for axis, (dimension, name) in _open_axes(value).items():
            lengths = tuple(outputs[number][axis] for _, outputs in trials)
            dimension.dim_param = known.get(lengths) or f"{value.name}_{name}"


def _open_axes(
    value: onnx.ValueInfoProto,
) -> dict[int, tuple[onnx.TensorShapeProto.Dimension, str]]:
    dimensions = value.type.tensor_type.shape.dim
    is_open = [not each.HasField("dim_value") for each in dimensions]
    names: Sequence[str] = ["batch", *(f"axis_{axis}" for axis in range(1, len(dimensions)))]
    if len(dimensions) == 4:
        names = _CHANNELS_FIRST if is_open[1:] == [False, True, True] else _CHANNELS_LAST
    return {axis: (each, names[axis]) for axis, each in enumerate(dimensions) if is_open[axis]}
