"""The lines of a plan that name a flag which would suit the data better."""

from __future__ import annotations

import statistics

from tfrobust.segmentation.data import DatasetSummary
from tfrobust.segmentation.learner.config import LearnerConfig

_THICKEST = 4  # Slices that lie farther apart than so many pixels tell little about each other.
_FEWEST_SLICES = 16


def hints(survey: DatasetSummary, config: LearnerConfig) -> list[str]:
    """Returns a line for each of `--task` and `--dims` that the user might want."""
    lines = []
    if hint := survey.better_task:
        lines.append(
            f"  note         this run {hint.loss}: {hint.evidence}. --task {hint.task} does not"
        )
    slices = [each for each in survey.pairs if each.spacing]
    if config.dims == 2 and survey.scheme.task != "objects" and len(slices) * 2 > len(survey.pairs):
        thickness = statistics.median(each.spacing[0] / min(each.spacing[1:]) for each in slices)
        count = len(slices) / len({each.pair.image for each in slices})
        if thickness <= _THICKEST and count >= _FEWEST_SLICES:
            lines.append(
                "  note         each slice is predicted alone. --dims 3 would suit these volumes"
            )
    return lines
