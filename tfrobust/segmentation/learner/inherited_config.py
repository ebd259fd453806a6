"""What a new job takes over from the configuration in a bundle."""

from __future__ import annotations

import os

from tfrobust.core.storage import is_remote
from tfrobust.faults import UsageError, say
from tfrobust.segmentation.data.data_options import (
    LABEL_KEYS,
    LAYOUT_KEYS,
    PLACE_KEYS,
    SPLIT_KEYS,
)
from tfrobust.segmentation.learner import toml_file
from tfrobust.segmentation.learner.config import (
    LearnerConfig,
)
from tfrobust.segmentation.learner.data_location import is_same_data, paths_beside, settings_of_run
from tfrobust.segmentation.predict.bundle import Bundle

# These belong to the run that made the bundle, and to its machine.
_LEFT_BEHIND = (
    *PLACE_KEYS,
    *LAYOUT_KEYS,
    *LABEL_KEYS,
    *SPLIT_KEYS,
    *("out", "exclude", "initial_weights", "encoder_weights"),
    *("strategy", "precision", "onednn", "workers"),
)
_OF_THE_FOLDER = (
    *LAYOUT_KEYS,
    *(key for key in PLACE_KEYS if key not in ("data", "images")),
    *SPLIT_KEYS,
)


def inherited_config(bundle: Bundle, given: LearnerConfig, *, origin: str) -> LearnerConfig:
    """Returns the bundle's settings, changed by those that are set in `given`."""
    stored = toml_file.parse(bundle.config.encode(), origin=origin)
    kept = {key: value for key, value in stored.items() if key not in _LEFT_BEHIND}
    changes = given.model_dump(exclude_unset=True)
    if "label_field" in stored:  # It belongs to the classes, wherever the data lies.
        changes = {"label_field": stored["label_field"]} | changes
    if is_same_data(bundle, given):
        is_split_anew = any(changes.get(key) for key in ("val_fraction", "fold"))
        keys = set(_OF_THE_FOLDER) - ({"val_fraction", "fold"} if is_split_anew else set())
        known = paths_beside(bundle, given) | settings_of_run(bundle)
        inherited = {key: known[key] for key in keys - changes.keys() if key in known}
        if lacking := sorted(key for key, value in inherited.items() if value is None):
            raise UsageError(
                f"{origin} was trained on this data with {' and '.join(lacking)}, whose paths a "
                "bundle does not hold. Give them again, or name the run folder."
            )
        changes = inherited | changes
    sizes = {"resize": bundle.preparation.resize, "resize_from": bundle.preparation.resize_from}
    return LearnerConfig.from_settings(kept | sizes, origin=origin).replace(**changes)


def own_data(bundle: Bundle, *, origin: str) -> dict[str, str]:
    """Returns the settings that name the data of the bundle's own run."""
    stored = settings_of_run(bundle)
    named = {key: path for key, path in stored.items() if key in ("data", "images", "exclude")}
    place = named.get("images") or named.get("data")
    if place is None or not (is_remote(place) or os.path.exists(place)):
        reason = "data sets, and not on a folder"
        if place:
            reason = f"{place}, which is not there now"
        elif bundle.data:
            reason = "a folder whose path only its run folder holds"
        raise UsageError(
            f"{origin} was trained on {reason}. Name a folder, or pass --images DIR --masks DIR."
        )
    if "exclude" in named and not (is_remote(named["exclude"]) or os.path.exists(named["exclude"])):
        say(f"warning: {named.pop('exclude')} is gone, so the samples that it lists are scored too")
    return named
