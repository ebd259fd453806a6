"""Starts, watches and restarts training processes. Nothing here loads TensorFlow."""

from tfrobust.core.supervisor.loop import DEFAULT_HANG_TIMEOUT, DEFAULT_MAX_RESTARTS, supervise
from tfrobust.core.supervisor.restart_log import Restart, read_restarts

__all__ = ["DEFAULT_HANG_TIMEOUT", "DEFAULT_MAX_RESTARTS", "Restart", "read_restarts", "supervise"]
