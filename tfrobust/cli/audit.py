"""`tfrobust audit`."""

from __future__ import annotations

import contextlib
import json
import sys
from typing import Annotated

import typer

from tfrobust.cli import label_options


def audit(
    data: label_options.Data = None,
    images: label_options.Images = None,
    masks: label_options.Masks = None,
    json_file: Annotated[
        str | None,
        typer.Option("--json", metavar="FILE", help="Write every finding, for train --exclude."),
    ] = None,
    html_file: Annotated[
        str | None,
        typer.Option(
            "--html", metavar="FILE", help="Write one page with pictures of the findings."
        ),
    ] = None,
    jobs: Annotated[
        int | None,
        typer.Option(
            metavar="N", help="The number of processes. The default is one for each core."
        ),
    ] = None,
    classes: label_options.Classes = None,
    ignore_label: label_options.IgnoreLabel = None,
    binary: label_options.Binary = False,
    mask_suffix: label_options.MaskSuffix = None,
    label_field: label_options.LabelField = None,
    task: label_options.Task = None,
    exclude: label_options.Exclude = None,
    splits: label_options.Splits = None,
    regions: label_options.Regions = None,
    val_fraction: label_options.ValFraction = None,
    group_by: label_options.GroupBy = None,
    fold: label_options.Fold = None,
    max_pixels: label_options.MaxPixels = None,
    decode_timeout: label_options.DecodeTimeout = None,
) -> None:
    """Decode every image and mask, and report the classes and what is wrong.

    The exit status is 1 if there is an error, and 0 if there are only warnings.
    """
    flags = {key: value for key, value in locals().items() if value is not None}

    from tfrobust.audit import audit_dataset
    from tfrobust.core.storage import output_file

    with contextlib.ExitStack() as stack:  # A file that cannot be written is known before the scan.
        json_path, html_path = (
            None if name is None else stack.enter_context(output_file(name))
            for name in (json_file, html_file)
        )
        own = ("data", "json_file", "html_file")
        report = audit_dataset(data, **{key: flags[key] for key in flags.keys() - set(own)})
        encoding = sys.stdout.encoding or "utf-8"
        with contextlib.suppress(BrokenPipeError):  # `| head` must not cost the files below.
            print(str(report).encode(encoding, "backslashreplace").decode(encoding), flush=True)
        if json_path is not None:
            json_path.write_text(json.dumps(report.to_dict(), indent=2) + "\n", "ascii")
        if html_path is not None:
            from tfrobust.audit.page import audit_page

            html_path.write_text(audit_page(report), "utf-8")
    if report.errors:
        raise typer.Exit(1)
