"""The exceptions that tfrobust raises on purpose."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from tfrobust.faults.record import Fault


class UsageError(ValueError):
    """The call, configuration or folder cannot be used. The message has the cause and remedy."""


class FaultError(Exception):
    """Raised by a reader to leave one sample out. A guard records `fault` and goes on."""

    def __init__(self, fault: Fault) -> None:
        super().__init__(fault)
        self.fault = fault


class TooManyFaults(RuntimeError):
    """A run passed a limit of its `FaultPolicy`. `faults` holds all that it recorded."""

    def __init__(self, message: str, faults: Iterable[Fault] = ()) -> None:
        super().__init__(message)
        self.faults = list(faults)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (str(self), self.faults)
