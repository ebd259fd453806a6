"""tf.data guards: `guarded_map`, and the rescue of a pipeline that is already built."""

from tfrobust.guards.guarded_map import SourceNote, guarded_map, note_source
from tfrobust.guards.python_guard import Warned

__all__ = ["SourceNote", "Warned", "guarded_map", "note_source"]
