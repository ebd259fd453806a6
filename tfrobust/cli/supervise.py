"""`tfrobust supervise`."""

from __future__ import annotations

from typing import Annotated

import typer

from tfrobust.core import supervisor


def supervise(
    command: Annotated[
        list[str] | None,
        typer.Argument(metavar="-- COMMAND", help="What to run, such as: python my_script.py"),
    ] = None,
    workers: Annotated[
        int, typer.Option(metavar="N", help="Start a local cluster of N, each with its TF_CONFIG.")
    ] = 1,
    max_restarts: Annotated[
        int, typer.Option(metavar="N", help="Give up after N restarts in a row without progress.")
    ] = supervisor.DEFAULT_MAX_RESTARTS,
    hang_timeout: Annotated[
        float, typer.Option(metavar="SECONDS", help="How long a training loop may be silent.")
    ] = supervisor.DEFAULT_HANG_TIMEOUT,
) -> None:
    """Run a training script, and restart it after a crash or a hang."""
    raise typer.Exit(
        supervisor.supervise(
            command or [], workers=workers, max_restarts=max_restarts, hang_timeout=hang_timeout
        )
    )
