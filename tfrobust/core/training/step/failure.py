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
        blames_model: Whether the data looks sound.
        is_of_loss_alone: Whether the loss is NaN, while the targets and the gradients are finite.
        is_of_whole_batch: Whether no row can be to blame, as for the batch's shape or size.
    """

    code: str
    message: str
    overflowed: bool = False
    blames_model: bool = False
    is_of_loss_alone: bool = False
    is_of_whole_batch: bool = False

    def __str__(self) -> str:
        return self.message
