"""`segmentation_dataset`."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Literal

import tensorflow as tf

from tfrobust.core.guards import guarded_batches
from tfrobust.core.storage.excluded import Excluded
from tfrobust.faults import FaultLog, FaultPolicy, UsageError, as_fault_log, say
from tfrobust.segmentation.data import (
    DataOptions,
    PathLike,
    ReadLimits,
    SplitOptions,
    survey_dataset,
)
from tfrobust.segmentation.data.geometry import Size
from tfrobust.segmentation.data.survey.exclusions import exclusions_of
from tfrobust.segmentation.inputs.augmentation import Augmentation
from tfrobust.segmentation.inputs.cache import PixelCache
from tfrobust.segmentation.inputs.loader import Loader, as_given, rejections, typical_size
from tfrobust.segmentation.inputs.source import Recipe, WindowSource

_SPLITS = ("train", "val", "test", "all")
_MILD = Augmentation(flip_horizontal=True, scale=(0.8, 1.25), colour=0.15)


def segmentation_dataset(
    root: PathLike | None = None,
    *,
    images: PathLike | None = None,
    masks: PathLike | None = None,
    batch_size: int = 8,
    split: Literal["train", "val", "test", "all"] | None = None,
    resize: int | Size | None = None,
    crop_size: int | Size | None = None,
    augment: bool = False,
    shuffle: bool = True,
    seed: int = 0,
    classes: PathLike | None = None,
    ignore_label: int | str | None = None,
    binary: bool = False,
    mask_suffix: str | None = None,
    label_field: str | None = None,
    splits: PathLike | None = None,
    regions: PathLike | None = None,
    val_fraction: float | None = None,
    group_by: str | None = None,
    fold: str | None = None,
    exclude: Excluded = None,
    cache_megabytes: int = 1024,
    fault_log: FaultLog | str | os.PathLike[str] | None = None,
    policy: FaultPolicy | None = None,
) -> tf.data.Dataset:
    """Returns guarded batches of images and masks. A bad pair costs that pair alone.

    ```python
    train = segmentation_dataset("samples/nuclei", split="train", crop_size=128, augment=True)
    history = fit_robust(model, train, epochs=20)
    ```

    Images are float32 (N, H, W, channels), with their raw values, unless volumes differ so
    widely that each is standardised. Masks are int32 (N, H, W) class
    numbers, where ignored pixels hold 255 (65535 past 255 classes). Each pass reads every pair
    once, in a new order and with new crops, which `seed` replays. tf.data's autotuner is off, so
    give a `map` that you add its own `num_parallel_calls`.

    Args:
        root: A folder or URL, whose layout is detected.
        images: The folder of images, in place of `root`.
        masks: The folder of masks or an annotation file, or a folder's name in each split.
        batch_size: The most samples in a batch.
        split: Which pairs. Where the folder has no validation split, `train` and `val` hold out a
            fifth. By default, all that the folder does not mark as validation or test.
        resize: The height and width that every pair is given. Without this or `crop_size`, pairs
            of mixed sizes are given the median size.
        crop_size: The size of a random window to cut from each pair, after any resizing.
        augment: Whether to mirror, scale and recolour the samples at random.
        shuffle: Whether to shuffle, rather than go by name.
        seed: Where the order, the crops and the augmentation come from.
        classes: A class list.
        ignore_label: The mask value or colour that means unlabelled.
        binary: Whether every non-zero mask value is foreground.
        mask_suffix: What a mask's name adds to its image's.
        label_field: The attribute of a vector file, or the column of a table, that gives the class.
        splits: A folder of split lists, a table of name and split, or `none` to use no list.
        regions: The folder of field-of-view masks, or its name in each split.
        val_fraction: The share to hold out, in place of a fifth.
        group_by: A regular expression. Paths with the same first group stay on one side.
        fold: `K/N`, to validate on the K-th of N parts.
        exclude: A fault log, an audit, the file of either, or paths: the samples to leave out.
        cache_megabytes: The memory for decoded pixels, which later passes reuse.
        fault_log: A `FaultLog` or a path. `fit_robust` sees the faults without it.
        policy: The limits outside `fit_robust`. By default, only 100 failures in a row.

    Raises:
        UsageError: If the folder cannot be used, or has no usable pair.
    """
    if split not in (None, *_SPLITS):
        raise UsageError(f"There is no split {split!r}. Choose from {', '.join(_SPLITS)}.")
    if batch_size < 1:
        raise UsageError(f"batch_size is {batch_size}. Give 1 or more.")
    size, window = _as_size(resize, "resize"), _as_size(crop_size, "crop_size")
    options = DataOptions.of(locals() | {"data": root, "task": "semantic"})
    dataset_files = options.discover()
    survey = survey_dataset(
        dataset_files,
        labels=options.labels,
        exclude=exclusions_of(exclude, dataset_files),
        validation=split in ("train", "val") or options.split != SplitOptions(),
        split_options=options.split,
        limits=ReadLimits(outage_seconds=(policy or FaultPolicy()).outage_seconds),
    )
    for line in survey.lines:
        say(line)
    log = as_fault_log(fault_log)
    for fault in survey.faults:
        log.record(as_given(fault))

    chosen = split or ("train" if survey.split("train") else "all")
    pairs = [each for each in survey.pairs if chosen in ("all", each.pair.split)]
    if not pairs:
        raise UsageError(f"There is no usable pair in the {chosen} split. {survey.lines[-1]}.")
    if size is None and window is None:
        size = typical_size(pairs)
        if any((each.height, each.width) != size for each in pairs):
            say(f"Sizes are mixed: each pair is resized to {size[0]}x{size[1]} (resize, crop_size)")
    recipe = Recipe(
        window=window or size or typical_size(pairs),
        resize=size,
        augmentation=_MILD if augment else Augmentation(),
        shuffle=shuffle,
        seed=seed,
    )
    rejected = {p: fault for p, fault in rejections(survey).items() if chosen in ("all", p.split)}
    loader = Loader(survey, limits=ReadLimits(), cache=PixelCache(cache_megabytes * 2**20))
    source = WindowSource(loader, pairs, recipe, rejected)
    return guarded_batches(source, batch_size, fault_log=log, policy=policy)


def _as_size(given: int | Sequence[int] | None, name: str) -> Size | None:
    if given is None:
        return None
    sides = list(given) if isinstance(given, Sequence) else [given, given]
    if len(sides) != 2 or isinstance(given, str) or min(sides) < 1:
        raise UsageError(f"{name} is {given!r}. Give one side, or (height, width), of 1 or more.")
    return int(sides[0]), int(sides[1])
