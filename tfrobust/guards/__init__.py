"""Guards around the loading of samples: `guarded_map`, and whole batches loaded in Python."""

from tfrobust.guards.batch_loader import Warned, guarded_batches
from tfrobust.guards.guarded_map import guarded_map

__all__ = ["Warned", "guarded_batches", "guarded_map"]
