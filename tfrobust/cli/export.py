"""`tfrobust export`."""

from __future__ import annotations

from typing import Annotated

import typer

from tfrobust.cli.evaluate import Model
from tfrobust.faults import printable


def export(
    model: Model,
    out: Annotated[
        str, typer.Option(metavar="FILE", help="The .onnx or .tflite file or URL to write.")
    ],
    int8: Annotated[
        bool, typer.Option("--int8", help="Quantize by the run's data, and say what that costs.")
    ] = False,
    no_flips: Annotated[
        bool, typer.Option("--no-flips", help="Do not average over mirror images: twice as fast.")
    ] = False,
    data: Annotated[
        str | None, typer.Option(metavar="DIR", help="The data for --int8, if the run's has moved.")
    ] = None,
) -> None:
    """Write a trained model as a verified ONNX or TFLite file."""
    from tfrobust.segmentation.learner.exporting import Shipment

    for line in Shipment(model, out, int8=int8, flips=not no_flips, data=data).write():
        print(printable(line))
