"""tf.data guards: `guarded_map`, and the rescue of a pipeline that is already built."""

from tfrobust.guards.batch_guard import Warned, guarded_batches
from tfrobust.guards.guarded_map import guarded_map

__all__ = ["Warned", "guarded_batches", "guarded_map"]
