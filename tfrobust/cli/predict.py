"""`tfrobust predict`."""

from __future__ import annotations

from typing import Annotated

import typer

from tfrobust.cli import label_options as shared
from tfrobust.cli.evaluate import Model, Runtime
from tfrobust.faults import counted, printable


def predict(
    model: Model,
    images: Annotated[
        str, typer.Argument(metavar="IMAGES", help="An image, a folder of them, or a data set.")
    ],
    out: Annotated[str, typer.Option(metavar="DIR", help="The folder or URL for the masks.")],
    runtime: Runtime = None,
    probabilities: Annotated[
        bool, typer.Option("--probabilities", help="Also write each class's, as a .npy file.")
    ] = False,
    max_pixels: shared.MaxPixels = None,
    overlay: Annotated[
        bool, typer.Option("--overlay", help="Also write each image with its prediction on it.")
    ] = False,
    polygons: Annotated[
        bool, typer.Option("--polygons", help="Also write each image's regions as GeoJSON.")
    ] = False,
    min_area: Annotated[
        float,
        typer.Option(metavar="X", help="Drop smaller regions, in the image's units or pixels."),
    ] = 0,
    exclude: shared.Exclude = None,
) -> None:
    """Write a mask for each image."""
    from tfrobust.audit import progress_bar
    from tfrobust.segmentation.data import ReadLimits
    from tfrobust.segmentation.learner import toml_file
    from tfrobust.segmentation.predict.bundle import read_bundle
    from tfrobust.segmentation.predict.folder import predict_folder

    bundle = read_bundle(model)
    tile_size = toml_file.parse(bundle.config.encode(), origin=model).get("tile_size")
    predictor = bundle.predictor(runtime or bundle.fastest_runtime, tile_size=tile_size)
    with progress_bar("Predicting") as progress:
        result = predict_folder(
            predictor,
            images,
            out,
            labels=bundle.labels,
            image_format=bundle.image_format,
            probabilities=probabilities,
            overlay=overlay,
            polygons=polygons,
            min_area=min_area,
            exclude=exclude,
            limits=None if max_pixels is None else ReadLimits(max_pixels=max_pixels),
            progress=progress,
        )
    print(printable(f"Wrote {counted(len(result.written), 'mask')} to {out}"))
    if result.failed:
        print(f"{counted(result.failed, 'image')} could not be used: see faults.jsonl there")
        raise typer.Exit(1)
