"""The entry point: finds the command, and turns errors into exit statuses."""

from __future__ import annotations

import difflib
import importlib
import os
import re
import signal
import sys
import traceback
from collections.abc import Sequence
from typing import Annotated, Any, NoReturn

import typer

import tfrobust
from tfrobust.cli.quiet import VERBOSE_VARIABLE, quiet_tensorflow
from tfrobust.core.liveness import watch
from tfrobust.core.storage import StorageError
from tfrobust.faults import TooManyFaults, UsageError, printable

_COMMANDS = ("audit", "train", "evaluate", "predict", "export", "faults", "supervise")
_NOT_IN_LITE = ("tensorflow", "keras", "cv2", "matplotlib", "tf2onnx")
_VERBOSE_HELP = "Add --verbose to see tracebacks and TensorFlow's own messages."
_ParserError: Any = typer.BadParameter.__base__  # Typer does not export it under a stable name.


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
    except (UsageError, StorageError) as error:
        _fail(f"Error: {error}", 2)
    except ModuleNotFoundError as error:
        if error.name not in _NOT_IN_LITE:
            raise
        _fail(f"Error: this needs {error.name}, which the lite install lacks: pip install .", 2)
    except TooManyFaults as error:
        _fail(str(error), 1)
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)


def _run(words: list[str]) -> int:
    if not words[0].startswith("-") and words[0] not in _COMMANDS:
        advice = _nearest(words[0], _COMMANDS) or f"Choose from {', '.join(_COMMANDS)}."
        raise UsageError(f"There is no command {words[0]!r}. {advice}")
    app = typer.Typer(add_completion=False, rich_markup_mode=None, epilog=_VERBOSE_HELP)
    app.callback()(_options)
    chosen = words[:1] if words[0] in _COMMANDS else []
    for name in chosen or _COMMANDS:
        module = importlib.import_module(f"tfrobust.cli.{name}")
        app.command(name, epilog=_VERBOSE_HELP)(getattr(module, name))
    group = typer.main.get_group(app)
    try:
        return int(group.main(words, prog_name="tfrobust", standalone_mode=False) or 0)
    except typer.Abort as abort:  # Typer takes any EOFError for a user who left a prompt.
        raise abort.__cause__ or KeyboardInterrupt from None
    except _ParserError as error:
        parameters = (group.commands[chosen[0]] if chosen else group).params
        options = [name for each in parameters for name in (*each.opts, *each.secondary_opts)]
        raise UsageError(_explain(error.format_message(), chosen, options)) from None


def _explain(problem: str, command: list[str], options: list[str]) -> str:
    """Rewords the parser's complaint as one line that ends in a remedy."""
    see_help = f"See `{' '.join(['tfrobust', *command, '--help'])}`."
    unknown = re.match(r"No such option:? '?([^\s']+)", problem)
    if unknown is None:
        return f"{' '.join(problem.split()).rstrip('.')}. {see_help}"
    if command == ["supervise"]:
        see_help = "Put -- before the command that is to be run."
    valid = [name for name in options if name.startswith("-")] + ["--help", "--verbose"]
    return f"There is no option {unknown[1]}. {_nearest(unknown[1], valid) or see_help}"


def _nearest(word: str, valid: Sequence[str]) -> str:
    names = {name.lstrip("-"): name for name in valid}
    typed = word.lstrip("-").lower()
    matches = difflib.get_close_matches(typed, names, 1) or [
        name for name in names if len(typed) > 1 and name.startswith(typed)
    ]
    return f"Did you mean {names[matches[0]]}?" if matches else ""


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
    watch.final(message)
    if os.environ.get(VERBOSE_VARIABLE):
        traceback.print_exc()
    print("\n".join(printable(line) for line in message.split("\n")), file=sys.stderr)
    sys.exit(status)
