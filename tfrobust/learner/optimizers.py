"""Optimizers that train some variables faster or slower than the others."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import keras


class _Paced(keras.optimizers.Optimizer):
    """Multiplies the learning rate of each variable by a factor of its own."""

    _factors: Sequence[float] = ()

    def build_with_factors(self, factors: Sequence[tuple[keras.Variable, float]]) -> None:
        """Builds the optimizer for these variables."""
        self.build([variable for variable, _ in factors])
        self._factors = tuple(factor for _, factor in factors)

    def update_step(self, gradient: Any, variable: Any, learning_rate: Any) -> None:
        factor = self._factors[self._get_variable_index(variable)]
        super().update_step(gradient, variable, learning_rate * factor)


@keras.saving.register_keras_serializable("tfrobust")
class AdamW(_Paced, keras.optimizers.AdamW):
    """`keras.optimizers.AdamW`, with a factor for each variable."""
