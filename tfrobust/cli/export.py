"""`tfrobust export`."""

from __future__ import annotations

from typing import Annotated

import typer

from tfrobust.cli.evaluate import Model
from tfrobust.faults import printable


def export(
    model: Model,
    out: Annotated[str, typer.Option(metavar="FILE.onnx", help="The file or URL to write.")],
) -> None:
    """Write a trained model as a verified ONNX file."""
    from tfrobust import serving
    from tfrobust.core.storage import output_file

    if model.endswith(".keras"):
        with output_file(out) as scratch:
            serving.export_onnx(serving.load_model(model), scratch)
    else:
        serving.read_bundle(model).export_onnx(out)
    print(printable(f"Wrote {out}, verified against Keras in ONNX Runtime"))
