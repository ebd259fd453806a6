"""Guards around the loading of samples: `guarded_map`, and whole batches loaded in Python."""

from tfrobust.core.guards.batch_loader import LoadedSample, guarded_batches
from tfrobust.core.guards.guarded_map import guarded_map

__all__ = ["LoadedSample", "guarded_batches", "guarded_map"]
