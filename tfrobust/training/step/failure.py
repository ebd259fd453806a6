"""How a step says that it has failed."""

from __future__ import annotations

import dataclasses


@dataclasses.dataclass
class StepFailed(Exception):
    """A step met a fault, and has left no trace.

    Attributes:
        code: The code of the fault.
        message: Its cause.
        overflowed: Whether the loss was infinite, as it is when finite outputs are far off.
        blames_model: Whether the data is known to be sound.
    """

    code: str
    message: str
    overflowed: bool = False
    blames_model: bool = False

    def __str__(self) -> str:
        return self.message
