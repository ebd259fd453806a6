"""Pairs to augmented batches. Importing this loads TensorFlow."""

from tfrobust.inputs.augmentation import Augmentation
from tfrobust.inputs.dataset import segmentation_dataset
from tfrobust.inputs.loader import Loader, as_given, class_pixels, rejections, typical_size
from tfrobust.inputs.pipeline import Feed, Recipe

__all__ = [
    "Augmentation",
    "Feed",
    "Loader",
    "Recipe",
    "as_given",
    "class_pixels",
    "rejections",
    "segmentation_dataset",
    "typical_size",
]
