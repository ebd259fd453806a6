"""`tfrobust export`."""

from __future__ import annotations

import os
from typing import Annotated

import typer

from tfrobust.cli.evaluate import Model
from tfrobust.faults import UsageError, printable


def export(
    model: Model,
    out: Annotated[str, typer.Option(metavar="FILE.onnx", help="The file or URL to write.")],
) -> None:
    """Write a trained model as a verified ONNX file."""
    if (extension := os.path.splitext(out)[1]).lower() not in ("", ".onnx"):
        raise UsageError(f"export writes ONNX, and not {extension}. End --out in .onnx.")

    from tfrobust import serving

    if model.endswith(".keras"):
        serving.export_onnx(serving.load_model(model), out)
    else:
        serving.read_bundle(model).export_onnx(out)
    print(printable(f"Wrote {out}, verified against Keras in ONNX Runtime"))
