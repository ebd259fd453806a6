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
    str | None, typer.Option("--masks", metavar="DIR", help="The masks, in place of DATA.")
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
    int | None,
    typer.Option("--ignore-label", metavar="N", help="The mask value that means unlabelled."),
]
Binary = Annotated[bool, typer.Option("--binary", help="Read every non-zero value as foreground.")]
MaskSuffix = Annotated[
    str | None,
    typer.Option(
        "--mask-suffix", metavar="TEXT", help="What a mask's name adds to its image's, as _mask."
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
