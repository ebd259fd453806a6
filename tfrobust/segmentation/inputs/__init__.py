"""Pairs to augmented batches. Importing this loads TensorFlow."""

from tfrobust.segmentation.inputs.augmentation import Augmentation
from tfrobust.segmentation.inputs.cache import PixelCache
from tfrobust.segmentation.inputs.dataset import segmentation_dataset
from tfrobust.segmentation.inputs.loader import (
    Loader,
    as_given,
    class_pixels,
    rejections,
    typical_size,
)
from tfrobust.segmentation.inputs.own_augmentation import Augment
from tfrobust.segmentation.inputs.sampling import PART_BYTES
from tfrobust.segmentation.inputs.source import Recipe, WindowSource

__all__ = [
    "PART_BYTES",
    "Augment",
    "Augmentation",
    "Loader",
    "PixelCache",
    "Recipe",
    "WindowSource",
    "as_given",
    "class_pixels",
    "rejections",
    "segmentation_dataset",
    "typical_size",
]
