"""Small models whose right answers are known."""

import numpy as np

from tfrobust.segmentation.data import ImageFormat, LabelScheme
from tfrobust.segmentation.predict.runtimes import Runtime
from tfrobust.serving import Predictor

LABELS = LabelScheme(names=("dark", "bright"), labels=(0, 200), ignored=(255,))
GREY = ImageFormat(channels=1, dtype="uint8")


def predictor_of(run, *, size=(None, None), channels=1, classes=2, batch=None, **options):
    """Returns a predictor whose model is a NumPy function."""
    return Predictor(Runtime(run, (batch, *size, channels), (batch, *size, classes)), **options)


def threshold(images):
    """Logits under which a pixel above 127 is the second class."""
    return np.concatenate([127.5 - images, images - 127.5], -1) / 100


def noise(*shape):
    return np.random.default_rng(0).integers(0, 256, shape, dtype=np.uint8)
