"""Says why a step has failed, and tells its faults from bugs."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tfrobust.core.guards.causes import cause_of, is_bug, python_error_name
from tfrobust.core.training.step import measures
from tfrobust.core.training.step.failure import StepFailed
from tfrobust.core.training.step.measures import StepMeasures, is_float
from tfrobust.faults import UsageError

_STEP_ERRORS = (tf.errors.InvalidArgumentError, tf.errors.OutOfRangeError, tf.errors.DataLossError)
_MEMORY_ERRORS = (tf.errors.ResourceExhaustedError, MemoryError)
# cuDNN's tuning reports a lack of memory as these.
_TUNING_ERRORS = (tf.errors.UnknownError, tf.errors.NotFoundError, tf.errors.InternalError)
_TUNING_RAN_OUT = re.compile(r"(?s)(algorithm|[Aa]utotun).*(RESOURCE_EXHAUSTED|[Oo]ut of memory)")
# TensorFlow gives these the class of a bad label, so only its words tell them apart.
_NOT_COMPILABLE = re.compile(
    "unsupported operations when trying to compile|compile-time constant|XLA compilation requires"
)
_OF_THE_MACHINE = re.compile("No OpKernel was registered|Cannot assign a device|in the collective")


def failure_of_error(error: BaseException, *, is_usual_batch: bool) -> StepFailed | None:
    """Returns the fault that `error` is, or `None` if it is a bug or an interrupt.

    Raises:
        UsageError: If XLA cannot compile the step.
    """
    is_tuning = isinstance(error, _TUNING_ERRORS) and _TUNING_RAN_OUT.search(error.message)
    if isinstance(error, _MEMORY_ERRORS) or is_tuning:
        return StepFailed("out_of_memory", cause_of(error), is_of_whole_batch=True)
    if is_bug(error) or python_error_name(error) == "TypeError":
        return None
    if isinstance(error, _STEP_ERRORS):
        if _NOT_COMPILABLE.search(error.message):
            raise UsageError(
                f"XLA cannot compile this step: {cause_of(error)[:400]}\n"
                "Compile the model with jit_compile=False, or replace that operation."
            ) from error
        return (
            None
            if _OF_THE_MACHINE.search(error.message)
            else StepFailed("step_error", cause_of(error))
        )
    # An eager step is not traced, so a batch of another shape shows as a Python error.
    if not is_usual_batch and isinstance(error, ValueError):
        return StepFailed("step_error", cause_of(error), is_of_whole_batch=True)
    return None


def failure_of_reading(
    reading: StepMeasures, limits: np.ndarray, losses: Sequence[str], parts: Sequence[Any]
) -> StepFailed:
    """Returns why a single step on the replicas' `parts` has passed its `limits`."""
    numbers = reading.greatest
    if numbers[measures.BAD_INDICES]:
        return StepFailed("step_error", "an Embedding was given an index outside its input_dim")
    loss = np.nan if numbers[measures.NAN_LOSS] else numbers[measures.LOSS]
    cause = None
    if (variable := reading.broken_variable()) is not None:
        cause = f"the variable {variable.name.split(':')[0]} became NaN or infinite"
    elif not np.isfinite(numbers[measures.UPDATE]) or np.isnan(numbers[measures.GRADIENT]):
        cause = "the gradients, or the update that they make, are NaN or infinite"
    elif numbers[measures.BAD_INPUTS]:
        cause = "a layer was given NaN or infinity"
    targets = [part[1:] if isinstance(part, tuple) else part for part in parts]
    is_learnable = cause is None and bool(np.isfinite(numbers[measures.LOSS]))
    is_learnable = is_learnable and not (np.isnan(loss) and holds_non_finite(targets))
    if is_learnable and (spike := _spike(reading, limits)):
        return spike
    if not np.isfinite(loss):
        cause = f"the {' + '.join(losses)} is {loss}"
    is_data_finite = not holds_non_finite(parts)
    return StepFailed(
        "non_finite",
        f"{cause}{'' if is_data_finite else ', and the data holds NaN or infinity'}",
        overflowed=bool(np.isinf(loss)),
        blames_model=bool(np.isfinite(loss)) and is_data_finite,
        is_of_loss_alone=is_learnable,
    )


def _spike(reading: StepMeasures, limits: np.ndarray) -> StepFailed | None:
    names = (each.name.split(":")[0] for each in reading.layout.statistics)
    subjects = ["the loss", "the norm of the gradients", *(f"the change of {n}" for n in names)]
    watched = (each[measures.LOSS :].tolist() for each in (reading.greatest, limits))
    beyond = [each for each in zip(subjects, *watched, strict=False) if not each[1] <= each[2]]
    if not beyond:
        return None
    subject, value, limit = max(beyond, key=lambda each: each[1] / (each[2] or 1))
    return StepFailed("spike", f"{subject} is {value:.3g}, and recent steps allow for {limit:.3g}")


def holds_non_finite(nested: Any) -> bool:
    """Returns whether any floating-point value in nested tensors is NaN or infinite."""
    leaves = tf.nest.flatten(nested, expand_composites=True)
    return any(is_float(leaf) and not np.isfinite(leaf).all() for leaf in leaves)


def made_finite(nested: Any) -> Any:
    """Returns nested tensors with 1 in place of each NaN and infinity."""

    def filled(leaf: Any) -> Any:
        return (
            tf.where(tf.math.is_finite(leaf), leaf, tf.ones_like(leaf)) if is_float(leaf) else leaf
        )

    return tf.nest.map_structure(filled, nested, expand_composites=True)


def are_broken(outputs: Any) -> bool:
    """Returns whether outputs are not finite. Minus infinity may mask some of a row's logits."""
    leaves = tf.nest.flatten(outputs, expand_composites=True)
    arrays = (np.asarray(leaf) for leaf in leaves if is_float(leaf))
    peaks = (each.max(-1) if each.ndim > 1 else each for each in arrays if each.size)
    return any(not np.isfinite(each).all() for each in peaks)
