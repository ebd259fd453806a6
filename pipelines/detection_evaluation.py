"""Scores a detector whose images have different numbers of boxes, some of them none.

    python pipelines/detection_evaluation.py

The scenes are drawn here, and one cannot be loaded. The detector has no weights: it reports each
bright cell of a grid. What matters is that the metric sees each image with its own boxes.
"""

import keras
import numpy as np
import tensorflow as tf

from tfrobust import evaluate_robust, guarded_map

CELL, GRID = 8, 4
CELLS = np.array(
    [[y, x, y + 1, x + 1] for y in range(GRID) for x in range(GRID)], np.float32
) * np.float32(CELL)


def load_scene(number):
    if number == 13:
        raise OSError("the annotation file is cut short")
    boxes = np.random.default_rng(number).permutation(CELLS)[: number % 5]
    image = np.zeros((CELL * GRID, CELL * GRID, 1), np.float32)
    for top, left, bottom, right in boxes.astype(int):
        image[top:bottom, left:right] = 1
    return image, {"boxes": boxes}


def detector():
    images = keras.Input((CELL * GRID, CELL * GRID, 1))
    scores = keras.layers.Flatten()(keras.layers.AveragePooling2D(CELL)(images))
    return keras.Model(images, {"scores": scores})


def precision_and_recall(samples):
    hits = found = wanted = 0
    for sample in samples:
        predicted = {tuple(box) for box in CELLS[sample.outputs["scores"] > 0.5]}
        hits += len(predicted & {tuple(box) for box in sample.labels["boxes"]})
        found += len(predicted)
        wanted += len(sample.labels["boxes"])
    return {"precision": hits / found, "recall": hits / wanted, "boxes": wanted}


def main(batch_size=8):
    signature = tf.TensorSpec((CELL * GRID, CELL * GRID, 1)), {"boxes": tf.TensorSpec((None, 4))}
    scenes = guarded_map(tf.data.Dataset.range(30), load_scene, output_signature=signature)
    result = evaluate_robust(
        detector(), scenes.ragged_batch(batch_size), compute_metrics=precision_and_recall
    )
    print(f"{result.metrics} from {result.samples} images, with {result.dropped} dropped")
    return result


if __name__ == "__main__":
    main()
