"""Rewords the fault of a sample whose label is no class, and puts it on the file that holds it."""

from __future__ import annotations

import dataclasses
import re
from typing import Any

import numpy as np
import tensorflow as tf

from tfrobust.core.training.adapters.adapter import Adapter
from tfrobust.faults import Fault, SampleId
from tfrobust.faults.inspectors import labels_among

_OUT_OF_RANGE = re.compile(
    r"label value of (-?\d+) which is outside the valid range of \[0, (\d+)\)"
)


def with_bad_label(
    fault: Fault, sample: SampleId, adapter: Adapter, data: Any, model: Any
) -> Fault:
    """Returns `fault` as it is, unless a label is its cause.

    Under XLA such a label only makes the loss NaN, so there it is looked for among the targets.
    """
    if found := _OUT_OF_RANGE.search(fault.message):
        value, classes = map(int, found.groups())
    elif fault.code == "non_finite" and (stray := _stray_label(data, model)):
        value, classes = stray
    else:
        return fault
    mask = labels_among(files) if len(files := adapter.files_of(sample)) > 1 else None
    holder = "the mask holds" if mask else "a label is"
    message = f"{holder} {value}, and the model's classes are 0 to {classes - 1}"
    return dataclasses.replace(fault, path=mask, message=message)


def _stray_label(data: Any, model: Any) -> tuple[int, int] | None:
    loss: Any = getattr(model, "loss", None)
    name = loss if isinstance(loss, str) else getattr(loss, "name", getattr(loss, "__name__", ""))
    outputs: Any = getattr(model, "outputs", None) or ()
    if "sparse" not in name or len(outputs) != 1 or not isinstance(data, tuple) or len(data) < 2:
        return None
    if not isinstance(data[1], tf.Tensor) or not (classes := outputs[0].shape[-1]):
        return None
    labels = np.asarray(data[1])
    ignored = loss.get_config().get("ignore_class") if hasattr(loss, "get_config") else None
    strays = labels[
        ((labels < 0) | (labels >= classes)) & (labels != ignored) & np.isfinite(labels)
    ]
    return (int(strays[0]), classes) if strays.size else None
