"""Starts, watches and restarts training processes. Nothing here loads TensorFlow."""

from tfrobust.core.supervisor.restart_log import Restart, read_restarts
from tfrobust.core.supervisor.restart_loop import (
    DEFAULT_HANG_TIMEOUT,
    DEFAULT_MAX_RESTARTS,
    supervise,
)

__all__ = ["DEFAULT_HANG_TIMEOUT", "DEFAULT_MAX_RESTARTS", "Restart", "read_restarts", "supervise"]
