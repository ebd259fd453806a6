"""Messages for the terminal, in which file names and error texts stay plain text."""

from __future__ import annotations

import sys

_LONGEST_MESSAGE = 500


def printable(text: str) -> str:
    """Escapes control characters and undecodable bytes, which a terminal would act on."""
    return "".join(
        character if character.isprintable() else character.encode("unicode_escape").decode()
        for character in text
    )


def one_line(text: str) -> str:
    """Joins the lines of `text`, and cuts it to a length that suits a log."""
    line = " ".join(filter(None, (part.strip() for part in text.splitlines())))
    return line if len(line) <= _LONGEST_MESSAGE else line[: _LONGEST_MESSAGE - 3] + "..."


def counted(number: int, noun: str) -> str:
    """Returns `1 step` or `2,000 steps`."""
    ending = "" if number == 1 else "es" if noun.endswith(("s", "tch")) else "s"
    return f"{number:,} {noun}{ending}"


def say(message: str) -> None:
    """Writes one line to standard error, over a progress bar if one is showing."""
    clear = "\r\x1b[K" if sys.stderr.isatty() and sys.stderr is sys.__stderr__ else ""
    sys.stderr.write(f"{clear}tfrobust: {printable(message)}\n")
    sys.stderr.flush()
