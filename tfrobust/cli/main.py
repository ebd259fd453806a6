"""The entry point: finds the command, and turns errors into exit statuses."""

from __future__ import annotations

import importlib
import os
import signal
import sys
import traceback
from collections.abc import Sequence
from typing import Annotated, NoReturn

import typer

import tfrobust
from tfrobust.cli.quiet import VERBOSE_VARIABLE, quiet_tensorflow
from tfrobust.faults import TooManyFaults, UsageError, printable

_COMMANDS = ("audit", "train", "evaluate", "predict", "export", "supervise")
_VERBOSE_HELP = "Add --verbose to see tracebacks and TensorFlow's own messages."


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    """Runs the command line, and exits with its status."""
    words = list(sys.argv[1:] if arguments is None else arguments)
    own = words[: words.index("--")] if "--" in words else words
    if "--verbose" in own:
        words.remove("--verbose")
        os.environ[VERBOSE_VARIABLE] = "1"
    if not os.environ.get(VERBOSE_VARIABLE):
        quiet_tensorflow()
    try:
        sys.exit(_run(words or ["--help"]))
    except UsageError as error:
        _fail(f"Error: {error}", 2)
    except TooManyFaults as error:
        _fail(str(error), 1)
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)


def _run(words: list[str]) -> int:
    app = typer.Typer(add_completion=False, rich_markup_mode=None, epilog=_VERBOSE_HELP)
    app.callback()(_options)
    for name in [words[0]] if words[0] in _COMMANDS else _COMMANDS:
        module = importlib.import_module(f"tfrobust.cli.{name}")
        app.command(name, epilog=_VERBOSE_HELP)(getattr(module, name))
    try:
        typer.main.get_command(app).main(words, prog_name="tfrobust")
    except SystemExit as stop:
        return int(stop.code or 0)
    return 0


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"tfrobust {tfrobust.__version__}")
        raise typer.Exit


def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version.")
    ] = False,
) -> None:
    """Train segmentation models through damaged data, and find the damage."""


def _fail(message: str, status: int) -> NoReturn:
    if os.environ.get(VERBOSE_VARIABLE):
        traceback.print_exc()
    print("\n".join(printable(line) for line in message.split("\n")), file=sys.stderr)
    sys.exit(status)
