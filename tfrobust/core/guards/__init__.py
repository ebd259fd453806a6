"""Guards, which catch the error of one sample while it is loaded, so that the others go on."""

from tfrobust.core.guards.batch_loader import LoadedSample, guarded_batches
from tfrobust.core.guards.guarded_map import guarded_map

__all__ = ["LoadedSample", "guarded_batches", "guarded_map"]
