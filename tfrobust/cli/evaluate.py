"""`tfrobust evaluate`."""

from __future__ import annotations

import contextlib
from typing import Annotated, Literal

import typer

from tfrobust.cli import label_options as shared
from tfrobust.cli.scores import print_scores
from tfrobust.faults import printable

Model = Annotated[str, typer.Argument(metavar="MODEL", help="A run folder or a bundle.")]
Runtime = Annotated[
    Literal["keras", "onnx"] | None,
    typer.Option(help="By default onnx, which is faster, if the bundle has such a file."),
]


def evaluate(
    model: Model,
    data: shared.Data = None,
    images: shared.Images = None,
    masks: shared.Masks = None,
    split: Annotated[
        Literal["train", "val", "test", "all"] | None,
        typer.Option(help="By default test, else a validation split, else all."),
    ] = None,
    json_file: Annotated[
        str | None, typer.Option("--json", metavar="FILE", help="Write the metrics as JSON.")
    ] = None,
    classes: shared.Classes = None,
    ignore_label: shared.IgnoreLabel = None,
    binary: shared.Binary = False,
    mask_suffix: shared.MaskSuffix = None,
    splits: shared.Splits = None,
    regions: shared.Regions = None,
    max_pixels: shared.MaxPixels = None,
    samples: Annotated[
        str | None,
        typer.Option(
            metavar="FILE.csv",
            help="Write a row for each sample of --split, or of every split, suspect masks first.",
        ),
    ] = None,
    cases: Annotated[
        str | None,
        typer.Option(metavar="FILE.csv", help="Write the Dice and HD95 of each case and class."),
    ] = None,
    label_field: shared.LabelField = None,
    exclude: shared.Exclude = None,
    runtime: Runtime = None,
) -> None:
    """Score a trained model on a data set, or without DATA on the one that it was trained on."""
    flags = {key: value for key, value in locals().items() if value is not None}

    from tfrobust.core.storage import output_file, write_json
    from tfrobust.segmentation.learner import LearnerConfig
    from tfrobust.segmentation.learner.inherited_config import own_data
    from tfrobust.segmentation.predict.bundle import read_bundle

    settings = {
        key: flags[key] for key in flags.keys() & LearnerConfig.model_fields.keys() - {"model"}
    }
    bundle = read_bundle(model)
    if data is None and images is None and masks is None:
        settings = own_data(bundle, origin=model) | settings
    config = LearnerConfig(**settings, strategy="one")
    with contextlib.nullcontext() if json_file is None else output_file(json_file) as scratch:
        from tfrobust.segmentation.learner import Learner

        metrics = Learner.from_bundle(model, config).validate(
            split, samples=samples, cases=cases, runtime=runtime or bundle.fastest_runtime
        )
        print_scores(metrics)
        if samples is not None:
            print(printable(f"A row for each sample, the most suspicious first: {samples}"))
        if cases is not None:
            print(printable(f"A row for each case and class: {cases}"))
        if scratch is not None:
            write_json(scratch, metrics)
