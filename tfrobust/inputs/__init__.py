"""Pairs to augmented batches. Importing this loads TensorFlow."""

from tfrobust.inputs.augmentation import Augmentation
from tfrobust.inputs.cache import PixelCache
from tfrobust.inputs.dataset import segmentation_dataset
from tfrobust.inputs.loader import Loader, as_given, class_pixels, rejections, typical_size
from tfrobust.inputs.own_augmentation import Augment
from tfrobust.inputs.sampling import PART_BYTES
from tfrobust.inputs.source import Recipe, WindowSource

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
