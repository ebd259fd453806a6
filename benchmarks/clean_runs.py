"""Clean runs of many kinds. None may have a fault, and above all no `spike`."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
from keras import layers, losses, optimizers
from keras.optimizers import schedules

from tfrobust import create_model, fit_robust

random = np.random.default_rng(0)
ROWS = random.normal(size=(1024, 16)).astype("float32")
CLASSES = ROWS[:, :4].argmax(1)
RARE = (ROWS[:, :1] > 2.5).astype("float32")
LINE = ROWS @ random.normal(size=(16, 1)).astype("float32")
IMAGES = random.normal(size=(256, 16, 16, 3)).astype("float32")
MASKS = (IMAGES[..., 0] > 1.5).astype("int32")
PICTURES = IMAGES, IMAGES[:, :4, :4].mean((1, 2)).argmax(1)
TOKENS = np.minimum(random.zipf(1.5, size=(512, 12)), 499)
TEXTS = TOKENS, TOKENS[:, 0] % 4
SPARSE = losses.SparseCategoricalCrossentropy(from_logits=True)
BINARY = losses.BinaryCrossentropy(from_logits=True)


def mlp(outputs: int, *middle: layers.Layer, activation: str | None = None) -> keras.Model:
    last = layers.Dense(outputs, activation)
    return keras.Sequential([keras.Input((16,)), layers.Dense(32, "relu"), *middle, last])


def linear() -> keras.Model:
    return keras.Sequential([keras.Input((16,)), layers.Dense(1)])


def cnn() -> keras.Model:
    block = [layers.Conv2D(8, 3), layers.BatchNormalization(), layers.ReLU()]
    head = [layers.GlobalAveragePooling2D(), layers.Dense(3)]
    return keras.Sequential([keras.Input((16, 16, 3)), *block, *head])


def unet(classes: int) -> keras.Model:
    return create_model("unet", num_classes=classes, filters=4, depth=2)


def recurrent(cell: type[layers.Layer]) -> keras.Model:
    return keras.Sequential([layers.Embedding(500, 8), cell(16), layers.Dense(4)])


def transformer() -> keras.Model:
    tokens = keras.Input((12,), dtype="int32")
    x = layers.Embedding(500, 16)(tokens)
    x = layers.LayerNormalization()(x + layers.MultiHeadAttention(2, 8, dropout=0.1)(x, x))
    return keras.Model(tokens, layers.Dense(4)(layers.Flatten()(x)))


def unfreezing(model: keras.Model) -> keras.callbacks.Callback:
    def set_trainable(value: bool) -> None:
        for layer in model.layers[:-1]:
            layer.trainable = value

    def unfreeze(epoch: int, logs: Any) -> None:
        if epoch == 3:
            set_trainable(True)
            model.compile("adam", SPARSE)

    set_trainable(False)
    return keras.callbacks.LambdaCallback(on_epoch_end=unfreeze)


def runs() -> Iterator[tuple[Any, ...]]:
    """Yields a name, a model, its optimizer and loss, the data, the batch size and keywords."""
    norm, classes = layers.BatchNormalization, (ROWS, CLASSES)
    warm_up = schedules.CosineDecay(0.0, 300, warmup_target=0.03, warmup_steps=100)
    restarts = schedules.CosineDecayRestarts(0.2, 150)
    jump = keras.callbacks.LearningRateScheduler(lambda epoch: 1e-6 if epoch < 6 else 0.03)
    fused = optimizers.SGD(0.05, 0.9, nesterov=True)
    yield "MLP", mlp(4), "adam", SPARSE, classes, 32, {}
    yield "MLP, one sample at a time", mlp(4), optimizers.SGD(0.05), SPARSE, classes, 1, {}
    yield "BatchNorm on two samples", mlp(4, norm()), "rmsprop", SPARSE, classes, 2, {}
    yield "Warm-up from 0", mlp(4, norm()), optimizers.AdamW(warm_up), SPARSE, classes, 32, {}
    yield "Cosine restarts", mlp(4), optimizers.SGD(restarts, 0.9), SPARSE, classes, 16, {}
    yield "A rate that jumps", mlp(4, norm()), "adam", SPARSE, classes, 32, {"callbacks": [jump]}
    yield "Dropout", mlp(4, layers.Dropout(0.7)), "nadam", SPARSE, classes, 4, {}
    yield "The whole set at once", mlp(4), optimizers.Lion(0.01), SPARSE, classes, 1024, {}
    weighted = {"class_weight": {0: 1.0, 1: 200.0}}
    yield "A rare, weighted class", mlp(1), "adam", BINARY, (ROWS, RARE), 1, weighted
    focal, rare = "binary_focal_crossentropy", (ROWS, RARE)
    yield "Focal loss", mlp(1, activation="sigmoid"), "adamax", focal, rare, 8, {}
    yield "A loss that reaches 0", linear(), optimizers.SGD(0.02), "mse", (ROWS, LINE), 4, {}
    yield "Adam at a loss of 0", linear(), optimizers.Adam(0.1), "mse", (ROWS, LINE), 16, {}
    prices = ROWS, 1e5 * np.exp(ROWS[:, :1])
    yield "Log-normal prices", mlp(1), optimizers.Adam(0.1), "mse", prices, 1, {}
    unscaled = ROWS * np.logspace(-3, 4, 16, dtype="float32"), LINE
    yield "Unscaled features", mlp(1, norm()), "adagrad", "huber", unscaled, 16, {}
    counts = ROWS, random.poisson(np.exp(ROWS[:, :1])).astype("float32")
    yield "Counts", mlp(1, activation="softplus"), "adadelta", "poisson", counts, 8, {}
    yield "A negative loss", mlp(16), "adafactor", "cosine_similarity", (ROWS, ROWS), 16, {}
    order = np.argsort(CLASSES)
    ordered = ROWS[order], CLASSES[order]
    yield "Sorted by class", mlp(4), optimizers.Adam(0.03), SPARSE, ordered, 2, {"shuffle": False}
    yield "CNN on 0-255", cnn(), fused, SPARSE, (128 + 40 * IMAGES, PICTURES[1]), 8, {}
    frozen = cnn()
    yield "Unfreezing", frozen, "adam", SPARSE, PICTURES, 8, {"callbacks": [unfreezing(frozen)]}
    yield "U-Net", unet(2), "adam", SPARSE, (IMAGES, MASKS), 1, {}
    sigmoid = keras.Sequential([unet(2), layers.Dense(1, "sigmoid")])
    sparse = IMAGES, (MASKS * (random.random((256, 1, 1)) < 0.1))[..., None].astype("float32")
    yield "Dice on mostly empty masks", sigmoid, "adamw", "dice", sparse, 4, {}
    yield "LSTM", recurrent(layers.LSTM), optimizers.RMSprop(0.01), SPARSE, TEXTS, 16, {}
    clipped = optimizers.Adam(0.03, global_clipnorm=1.0)
    yield "Plain RNN, clipped", recurrent(layers.SimpleRNN), clipped, SPARSE, TEXTS, 4, {}
    yield "Transformer", transformer(), optimizers.Lamb(0.01), SPARSE, TEXTS, 8, {}
    half = layers.Dense(32, "relu", dtype="mixed_float16")
    scaled = optimizers.LossScaleOptimizer(optimizers.Adam(0.01), dynamic_growth_steps=20)
    yield "float16", mlp(4, half), scaled, SPARSE, classes, 32, {}


def main() -> None:
    keras.utils.set_random_seed(0)
    faulty = 0
    for name, model, optimizer, loss, data, batch_size, options in runs():
        model.compile(optimizer, loss)
        epochs = min(max(2, 400 * batch_size // len(data[0])), 200)
        history = fit_robust(
            model, *data, batch_size=batch_size, epochs=epochs, verbose=0, **options
        )
        steps, last = sum(each.steps for each in history.counts), history.history["loss"][-1]
        print(
            f"{name}: {type(model.optimizer).__name__}, batches of {batch_size}, {steps:,} steps, "
            f"last loss {last:.2g}, {len(history.faults)} faults",
            flush=True,
        )
        faulty += bool(history.faults)
    sys.exit(faulty)


if __name__ == "__main__":
    main()
