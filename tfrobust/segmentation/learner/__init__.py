"""The configuration and the wiring of one segmentation job. Only `Learner` loads TensorFlow."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from tfrobust.segmentation.learner.config import LearnerConfig

if TYPE_CHECKING:
    from tfrobust.segmentation.learner.learner import Learner

__all__ = ["Learner", "LearnerConfig"]


def __getattr__(name: str) -> Any:
    if name != "Learner":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from tfrobust.segmentation.learner.learner import Learner

    return Learner
