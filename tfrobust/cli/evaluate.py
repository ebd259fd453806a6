"""`tfrobust evaluate`."""

from __future__ import annotations

import contextlib
from typing import Annotated, Literal

import typer

from tfrobust.cli import label_options as shared
from tfrobust.cli.scores import print_scores
from tfrobust.faults import UsageError

Model = Annotated[str, typer.Argument(metavar="MODEL", help="A run folder or a bundle.")]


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
) -> None:
    """Score a trained model on a data set."""
    from tfrobust.learner import LearnerConfig
    from tfrobust.storage import output_file, write_json

    if data is None and images is None and masks is None:
        raise UsageError("No data was given. Name a folder, or pass --images DIR --masks DIR.")
    given = {
        "data": data,
        "images": images,
        "masks": masks,
        "classes": classes,
        "ignore_label": ignore_label,
        "binary": binary,
        "mask_suffix": mask_suffix,
        "splits": splits,
        "regions": regions,
        "max_pixels": max_pixels,
    }
    settings = {key: value for key, value in given.items() if value is not None}
    config = LearnerConfig(**settings, strategy="one")
    with contextlib.nullcontext() if json_file is None else output_file(json_file) as scratch:
        from tfrobust.learner import Learner

        metrics = Learner.from_bundle(model, config).validate(split)
        print_scores(metrics)
        if scratch is not None:
            write_json(scratch, metrics)
