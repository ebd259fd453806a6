"""The version of the JSON documents that this package writes."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from tfrobust.faults import UsageError

VERSION = 1


def check_version(stored: Mapping[str, Any], what: str, known: int = VERSION) -> None:
    """Refuses a document from a later release."""
    if stored["version"] > known:
        raise UsageError(f"This {what} was written by a newer tfrobust. Upgrade to read it.")
