"""Calls a user's own augmentation, and checks what it returns."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

from tfrobust.core.guards.causes import explained, is_bug
from tfrobust.faults import Fault, FaultError

Augment = Callable[..., tuple[Any, Any]]


def augmented(
    augment: Augment, image: np.ndarray, mask: np.ndarray, random: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Returns what `augment` makes of copies of a window, since the window may lie in the cache.

    Raises:
        FaultError: With the code `input_error`, if it raises or returns something unusable.
    """
    try:
        return _checked_call(augment, image, mask, random)
    except Exception as error:
        if is_bug(error):
            raise
        message = f"augment failed: {explained(error)}"
        raise FaultError(Fault(code="input_error", stage="read", message=message)) from error


def _checked_call(
    augment: Augment, image: np.ndarray, mask: np.ndarray, random: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    seeded = {"random": random} if "random" in inspect.signature(augment).parameters else {}
    result = augment(image.copy(), mask.copy(), **seeded)
    if not (isinstance(result, tuple | list) and len(result) == 2):
        raise ValueError(f"augment returned a {type(result).__name__}, and not (image, mask)")
    pixels, labels = np.atleast_3d(result[0]), np.asarray(result[1])
    if (pixels.shape, labels.shape) != (image.shape, mask.shape):
        raise ValueError(
            f"augment turned the shapes {image.shape} and {mask.shape} into {pixels.shape} and "
            f"{labels.shape}, and must keep them"
        )
    if (labels != labels.astype(np.int32)).any():
        raise ValueError("augment blended the mask's classes, and must take the nearest pixel")
    return pixels, labels
