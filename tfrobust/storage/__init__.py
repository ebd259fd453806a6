"""Whole-or-nothing writes, and local and remote paths. Nothing here loads TensorFlow."""

from tfrobust.storage.atomic import PARTIAL_PREFIX, atomic_path, write_bytes, write_json

__all__ = ["PARTIAL_PREFIX", "atomic_path", "write_bytes", "write_json"]
