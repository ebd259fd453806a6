"""Says what a step does: training, a trial, scoring or prediction."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any


@dataclasses.dataclass(frozen=True, kw_only=True)
class StepDefinition:
    """What a step does.

    Attributes:
        function: A model's `train_step`, `test_step` or `predict_step`.
        prepare: Makes a batch into what `function` takes.
        trains: Whether weights and optimizers are guarded too, and not only seeds and metrics.
        applies: Whether the optimizers act.
        measures_gradients: Whether the backward pass is judged.
        updates_metrics: Whether the metrics other than the losses are updated.
        gives_logs: Whether the replicas' outputs are merged as logs, rather than listed.
    """

    function: Callable[[Any], Any]
    prepare: Callable[[Any], Any] = lambda data: data
    trains: bool = False
    applies: bool = False
    measures_gradients: bool = False
    updates_metrics: bool = True
    gives_logs: bool = True
