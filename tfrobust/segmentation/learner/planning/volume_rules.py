"""The rules of the plan for `dims = 3`. The spacing and the flat levels follow nnU-Net's."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from tfrobust.segmentation.data.images.resizing import resampled_shape
from tfrobust.segmentation.inputs.volumes import Case
from tfrobust.segmentation.learner.config import LearnerConfig
from tfrobust.segmentation.learner.planning.facts import DataFacts
from tfrobust.segmentation.learner.planning.machine import Machine
from tfrobust.segmentation.learner.planning.plan import Choice, Plan
from tfrobust.segmentation.learner.planning.rules import basis_of, budget_of

_THICK = 3  # Slices this many times as far apart as pixels are thick.
_COST = 4e5  # The time that training on a voxel takes with 8 filters, in operations.
_STEPS = 2500
_LEAST_PATCH, _USUAL_PATCH, _LARGEST_PATCH = 36**3, 64**3, 128**3
_MOST_PATCHES_ACROSS = 4
_LEAST_SIDE = 4  # Of the deepest level.
_BYTES_FOR_A_VOXEL = 3000
_OFF_CENTRE = 0.05


def plan(data: DataFacts, cases: Sequence[Case], machine: Machine, given: LearnerConfig) -> Plan:
    """Returns the plan. Each rule works from what `given` sets, and from the rules before it."""
    operations, is_ample = budget_of(machine, given)
    batch = given.batch_size if "batch_size" in given.model_fields_set else 2 * machine.replicas
    voxels = _LARGEST_PATCH if is_ample else _USUAL_PATCH
    if operations is not None and not is_ample:
        voxels = int(np.clip(operations / _COST / _STEPS / batch, _LEAST_PATCH, _LARGEST_PATCH))
    voxels = min(voxels, machine.memory // _BYTES_FOR_A_VOXEL // 2)
    resolution = _spacing(cases, voxels)
    spacing = given.spacing or resolution.settings["spacing"]
    shape = np.median([resampled_shape(c.shape, c.spacing, spacing) for c in cases], axis=0)
    ratio = spacing[0] / min(spacing[1:]) if spacing else 1
    flat = max(int(math.log2(ratio)), 0)
    patch = given.patch_size or _patch(shape, ratio, voxels)
    depth = int(np.clip(math.log2(min(patch[1:]) / _LEAST_SIDE), 1, 5 if is_ample else 4))
    flat = min(max(flat, depth - int(math.log2(max(patch[0] / 2, 1)))), depth)
    model = {"model": "unet", "filters": 32 if is_ample else 8, "depth": depth, "flat_levels": flat}
    reason = "as wide as the budget allows" + "; its first levels keep within the slices" * bool(
        flat
    )
    is_whole = (np.array(patch) >= 0.85 * shape).all()
    choices = [
        Choice("model", model, reason),
        resolution,
        Choice(
            "crop",
            {"patch_size": patch},
            "about the whole volume" if is_whole else "as much as the budget affords",
        ),
        Choice("batch", {"batch_size": batch}, "larger patches are worth more than many"),
        _augmentation(data),
        Choice("loss", {"class_balance": 0.0}, "weights beside Dice would swell small structures"),
    ]
    if given.optimizer == "adamw":
        rate = 0.002 if is_ample else 0.008
        choices.append(Choice("rate", {"learning_rate": rate}, "what suits this model under AdamW"))
    volumes = f"{len(cases):,} volumes of about {'x'.join(f'{n:.0f}' for n in shape)}"
    return Plan(
        f"for {volumes} with {basis_of(data, machine, given).partition(' with ')[2]}",
        tuple(choices),
    )


def _spacing(cases: Sequence[Case], voxels: int) -> Choice:
    """Takes the median spacing, or a coarser one where a patch would see too little."""
    known = np.array([case.spacing for case in cases if case.spacing])
    if not len(known):
        return Choice("resolution", {"spacing": None}, "the files give none")
    spacing, reason = np.median(known, axis=0), "the median of the volumes, in millimetres"
    if spacing[0] > _THICK * spacing[1:].min():
        spacing[0] = max(np.quantile(known[:, 0], 0.1), spacing[1:].min())
        reason = "the slices are thick, so the thinnest of them set the spacing"
    extent = np.median([np.multiply(c.shape, c.spacing) for c in cases if c.spacing], axis=0)
    while np.prod(extent / spacing) > _MOST_PATCHES_ACROSS**3 * voxels:
        spacing = np.maximum(spacing, spacing.min() * 1.05)
        reason = "coarser than the volumes, so that a patch sees enough of one"
    return Choice("resolution", {"spacing": tuple(float(f"{n:.4g}") for n in spacing)}, reason)


def _patch(shape: np.ndarray, thickness: float, voxels: int) -> tuple[int, ...]:
    """Shortens the side that is longest in millimetres, until the patch is small enough."""
    steps = np.where(shape >= 24, 8, np.where(shape >= 8, 4, 1))
    patch = np.maximum(shape // steps, 1) * steps
    while patch.prod() > 1.1 * voxels and (patch > steps).any():
        longest = (patch * (thickness, 1, 1) * (patch > steps)).argmax()
        patch[longest] -= steps[longest]
    return tuple(patch.astype(int).tolist())


def _augmentation(data: DataFacts) -> Choice:
    """Mirrors an axis of the slices unless some class lies to one side of it."""
    vertical, horizontal = (
        all(abs(each.offset[axis]) < _OFF_CENTRE for each in data.classes) for axis in (0, 1)
    )
    settings = {"flip_horizontal": horizontal, "flip_vertical": vertical, "rotation": 10.0}
    reason = "an axis is mirrored unless some class lies to one side"
    return Choice("augmentation", {**settings, "scale": (0.9, 1.1)}, reason)
