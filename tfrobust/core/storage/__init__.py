"""Whole-or-nothing writes, and local and remote paths. Nothing here loads TensorFlow."""

from tfrobust.core.storage.atomic import PARTIAL_PREFIX, atomic_path, write_bytes, write_json
from tfrobust.core.storage.cache import local_copy, original_path, output_file
from tfrobust.core.storage.errors import InUse, StorageError, cannot_write, explaining_full_disk
from tfrobust.core.storage.fingerprint import fingerprint_files
from tfrobust.core.storage.lease import LEASE_NAME
from tfrobust.core.storage.lock import LOCK_NAME, FolderLock
from tfrobust.core.storage.remote import is_remote
from tfrobust.core.storage.working import WorkingFolder, held_folder, working_folder, working_path

__all__ = [
    "LEASE_NAME",
    "LOCK_NAME",
    "PARTIAL_PREFIX",
    "FolderLock",
    "InUse",
    "StorageError",
    "WorkingFolder",
    "atomic_path",
    "cannot_write",
    "explaining_full_disk",
    "fingerprint_files",
    "held_folder",
    "is_remote",
    "local_copy",
    "original_path",
    "output_file",
    "working_folder",
    "working_path",
    "write_bytes",
    "write_json",
]
