"""The fit, evaluate and predict loops, the atomic step, checkpoints and strategies."""

from tfrobust.core.training.checkpoint.callback_state import StatefulCallback
from tfrobust.core.training.distribute.strategies import create_strategy, worker_index
from tfrobust.core.training.evaluate import Evaluation, evaluate_robust, predict_robust
from tfrobust.core.training.fit import fit_robust
from tfrobust.core.training.history import EpochCounts, RobustHistory
from tfrobust.core.training.sample_results import SampleResult

__all__ = [
    "EpochCounts",
    "Evaluation",
    "RobustHistory",
    "SampleResult",
    "StatefulCallback",
    "create_strategy",
    "evaluate_robust",
    "fit_robust",
    "predict_robust",
    "worker_index",
]
