"""What a bundle says of its data: enough to know that folder again, and not where it lay."""

from __future__ import annotations

import hashlib
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tfrobust.core.storage import is_remote, local_copy
from tfrobust.segmentation.data.data_options import (
    PLACE_KEYS,
)
from tfrobust.segmentation.learner import toml_file
from tfrobust.segmentation.learner.config import (
    PATH_KEYS,
    LearnerConfig,
)
from tfrobust.segmentation.predict.bundle import Bundle

_CREDENTIALS = re.compile(r"(?<=://)[^/]*@|\?.*")
_NEARBY_LEVELS = 2


def without_places(config: LearnerConfig) -> tuple[LearnerConfig, dict[str, Any]]:
    """Returns the settings that a bundle may hold, and its record of the data.

    The record has a hash of the data's path. Each other path of the data is there as seen from
    that folder, or as `None` if it lies far from it.
    """
    settings = config.model_dump(exclude_none=True)
    place = _place(settings)
    private = {key for key in PATH_KEYS if _is_location(settings.get(key, ""))}
    if place and os.path.dirname(place) != place and place in settings.get("group_by", ""):
        private.add("group_by")
    record: dict[str, Any] = {}
    if place:
        paths = {key: _seen_from(place, settings[key]) for key in PLACE_KEYS if key in private}
        paths |= dict.fromkeys(private & {"group_by"})
        record = {"digest": _digest(place), "paths": paths}
    return LearnerConfig(**{key: settings[key] for key in settings.keys() - private}), record


def is_same_data(bundle: Bundle, config: LearnerConfig) -> bool:
    """Returns whether `config` names the folder that the bundle's model was trained on."""
    place = _place(config.with_absolute_paths().model_dump())
    return bool(place) and _digest(place) == _digest_in(bundle)


def settings_of_run(bundle: Bundle) -> dict[str, Any]:
    """Returns the bundle's settings, with their paths if it lies in its run folder."""
    own = bundle.implied | toml_file.parse(bundle.config.encode(), origin="the bundle")
    if bundle.data and (text := read_run_file(bundle, "config.toml")):
        settings = toml_file.parse(text, origin=f"{bundle.run}/config.toml")
        if _digest(_place(settings)) == _digest_in(bundle):
            return own | settings
    return own


def read_run_file(bundle: Bundle, name: str) -> bytes:
    """Returns a file of the run folder that `bundle` lies in, or nothing if there is none."""
    try:
        return local_copy(f"{bundle.run}/{name}").read_bytes() if bundle.run else b""
    except OSError:
        return b""


def paths_beside(bundle: Bundle, config: LearnerConfig) -> dict[str, str | None]:
    """Returns the recorded paths, given that `config` names the same data."""
    place = _place(config.with_absolute_paths().model_dump())

    def full(path: str) -> str:
        if is_remote(place):
            return place if path == "." else f"{place}/{path}"
        return os.path.normpath(os.path.join(os.path.realpath(place), path))

    return {key: path and full(path) for key, path in (bundle.data or {}).get("paths", {}).items()}


def _place(settings: Mapping[str, Any]) -> str:
    place = settings.get("images") or settings.get("data") or ""
    return place.rstrip("/") if is_remote(place) else place


def _is_location(path: str) -> bool:
    return is_remote(path) or os.path.isabs(path)


def _digest(place: str) -> str:
    plain = _CREDENTIALS.sub("", place) if is_remote(place) else os.path.realpath(place)
    return hashlib.sha256(os.fsencode(plain)).hexdigest()


def _digest_in(bundle: Bundle) -> str | None:
    """Bundles before version 3 have no record, and hold the path itself."""
    if bundle.data is not None:
        return bundle.data.get("digest")
    place = _place(toml_file.parse(bundle.config.encode(), origin="the bundle"))
    return _digest(place) if place else None


def _seen_from(place: str, path: str) -> str | None:
    """Returns a path within `place`, or near it. The way to a distant one would spell it out."""
    if is_remote(place) or is_remote(path):
        inside = f"{path.rstrip('/')}/".removeprefix(f"{place}/").rstrip("/")
        return None if _is_location(inside) or "?" in inside else inside or "."
    top, target = Path(place).resolve(), Path(path).resolve()
    if target.is_relative_to(top):
        return target.relative_to(top).as_posix()
    for parent in top.parents[:_NEARBY_LEVELS]:
        if target.is_relative_to(parent) and parent not in Path.home().parents:
            return Path(os.path.relpath(target, top)).as_posix()
    return None
