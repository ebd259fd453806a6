"""The arguments and options of every command that reads a data set."""

from __future__ import annotations

from typing import Annotated

import typer

Data = Annotated[
    str | None,
    typer.Argument(metavar="DATA", help="The data set's folder or URL. Its layout is detected."),
]
Images = Annotated[
    str | None, typer.Option("--images", metavar="DIR", help="The images, in place of DATA.")
]
Masks = Annotated[
    str | None,
    typer.Option(
        "--masks",
        metavar="DIR",
        help="The masks, an annotation file, or a folder's name in each split.",
    ),
]
Classes = Annotated[
    str | None,
    typer.Option(
        "--classes",
        metavar="FILE",
        help="A class list: one name to a line, or a table of names with values or colours.",
    ),
]
IgnoreLabel = Annotated[
    str | None,
    typer.Option(
        "--ignore-label",
        metavar="N",
        help="The mask value, or a colour as #9b9b9b, that means unlabelled.",
    ),
]
Binary = Annotated[bool, typer.Option("--binary", help="Read every non-zero value as foreground.")]
MaskSuffix = Annotated[
    str | None,
    typer.Option(
        "--mask-suffix", metavar="TEXT", help="What a mask's name adds to its image's, as _mask."
    ),
]
Splits = Annotated[
    str | None,
    typer.Option(
        "--splits",
        metavar="PATH",
        help="A folder of train.txt, val.txt and test.txt, a table of name and split, or none.",
    ),
]
Regions = Annotated[
    str | None,
    typer.Option(
        "--regions", metavar="DIR", help="Field-of-view masks. Pixels outside them are ignored."
    ),
]
ValFraction = Annotated[
    float | None,
    typer.Option("--val-fraction", metavar="X", help="The share to hold out. The default is 0.2."),
]
GroupBy = Annotated[
    str | None,
    typer.Option(
        "--group-by", metavar="REGEX", help="Keep paths with the same first group on one side."
    ),
]
Fold = Annotated[
    str | None,
    typer.Option(
        "--fold", metavar="K/N", help="Validate on the K-th of N parts. In train, all/N runs each."
    ),
]
MaxPixels = Annotated[
    int | None,
    typer.Option(
        "--max-pixels",
        metavar="N",
        show_default=False,
        help="Refuse images with more pixels. The default is 500,000,000.",
    ),
]
DecodeTimeout = Annotated[
    float | None,
    typer.Option(
        "--decode-timeout",
        metavar="SECONDS",
        show_default=False,
        help="Give up on a pair that takes longer to decode. The default is 60.",
    ),
]
Task = Annotated[
    str | None,
    typer.Option(
        "--task",
        metavar="NAME",
        help="semantic (the default), multilabel for classes that overlap, or objects.",
    ),
]
LabelField = Annotated[
    str | None,
    typer.Option(
        "--label-field", metavar="NAME", help="The attribute of a vector file that gives the class."
    ),
]
Exclude = Annotated[
    str | None,
    typer.Option(
        "--exclude",
        metavar="FILE",
        help="Leave out the errors of a fault log or an audit, or the images in a list.",
    ),
]
