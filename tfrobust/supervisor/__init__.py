"""Starts, watches and restarts training processes. Nothing here loads TensorFlow."""

from tfrobust.supervisor.loop import DEFAULT_HANG_TIMEOUT, DEFAULT_MAX_RESTARTS, supervise
from tfrobust.supervisor.restarts import Restart, read_restarts

__all__ = ["DEFAULT_HANG_TIMEOUT", "DEFAULT_MAX_RESTARTS", "Restart", "read_restarts", "supervise"]
