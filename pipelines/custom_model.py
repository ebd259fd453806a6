"""Gives the Learner a model and a loss of your own.

python pipelines/custom_model.py [DATA] [--out RUN] [--epochs N]
"""

import argparse
from pathlib import Path

import keras
from keras import layers, ops

from tfrobust import Learner, LearnerConfig

SAMPLE = Path(__file__).parent.parent / "samples" / "nuclei"
IGNORED = 255


def dilated_network(channels: int, classes: int) -> keras.Model:
    """Sees far without pooling, and so takes images of any size."""
    images = features = keras.Input((None, None, channels))
    for rate in (1, 2, 4, 1):
        features = layers.Conv2D(12, 3, padding="same", dilation_rate=rate)(features)
        features = layers.ReLU()(layers.BatchNormalization(momentum=0.9)(features))
    return keras.Model(images, layers.Conv2D(classes, 1)(features), name="dilated")


def tversky_loss(masks, logits):
    """Counts a missed pixel as worse than a false one."""
    counted = ops.cast(masks != IGNORED, "float32")[..., None]
    actual = ops.one_hot(ops.cast(masks, "int32"), logits.shape[-1]) * counted
    predicted = ops.softmax(logits) * counted
    right, missed, false = (
        ops.sum(pixels, axis=(0, 1, 2))
        for pixels in (actual * predicted, actual * (1 - predicted), (1 - actual) * predicted)
    )
    return 1 - ops.mean((right + 1) / (right + 0.6 * missed + 0.4 * false + 1))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="?", default=SAMPLE)
    parser.add_argument("--out", default="runs/custom_model")
    parser.add_argument("--epochs", type=int, default=5)
    given = parser.parse_args()
    config = LearnerConfig(
        data=given.data, out=given.out, epochs=given.epochs, crop_size=64, crops_per_image=4
    )
    facts = Learner(config).statistics()
    model = dilated_network(len(facts["mean"]), len(facts["class_pixels"]))
    learner = Learner(config, model=model, loss=tversky_loss)
    learner.train()
    print(f"Mean IoU {learner.metrics['mean_iou']:.3f}. See {given.out}/report.html")


if __name__ == "__main__":
    main()
