"""The fit, evaluate and predict loops, the atomic step, checkpoints and strategies."""

from tfrobust.training.checkpoint.callback_state import StatefulCallback
from tfrobust.training.distribute.strategies import create_strategy, worker_index
from tfrobust.training.evaluate import Evaluation, evaluate_robust, predict_robust
from tfrobust.training.fit import fit_robust
from tfrobust.training.history import EpochCounts, RobustHistory
from tfrobust.training.sample_results import SampleResult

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
