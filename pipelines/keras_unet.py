"""A plain Keras U-Net script, made robust by one line.

    python pipelines/keras_unet.py FOLDER [EPOCHS]

FOLDER has `train` and `val` folders of square PNG images of one size. Beside each `name.png` is
`name-mask.png`, in which the foreground is not zero.
"""

import glob
import math
import sys
from pathlib import Path

import keras
import tensorflow as tf

from tfrobust import fit_robust

BATCH_SIZE = 4


def load(path):
    image = tf.io.decode_png(tf.io.read_file(path), channels=3)
    mask_path = tf.strings.regex_replace(path, r"\.png$", "-mask.png")
    mask = tf.io.decode_png(tf.io.read_file(mask_path), channels=1)
    return tf.cast(image, tf.float32) / 255, tf.one_hot(tf.cast(mask[..., 0] > 0, tf.int32), 2)


def batches(folder):
    """Returns the endless batches of a folder, and how many make one pass."""
    images = [str(path) for path in folder.glob("*.png") if not path.stem.endswith("-mask")]
    files = tf.data.Dataset.list_files([glob.escape(path) for path in sorted(images)], seed=0)
    samples = files.shuffle(len(images), seed=0).repeat().map(load, tf.data.AUTOTUNE)
    return samples.batch(BATCH_SIZE).prefetch(1), math.ceil(len(images) / BATCH_SIZE)


def unet(widths=(8, 16, 32)):
    def block(features, width):
        features = keras.layers.Conv2D(width, 3, padding="same", use_bias=False)(features)
        return keras.layers.ReLU()(keras.layers.BatchNormalization(momentum=0.9)(features))

    images = features = keras.Input((None, None, 3))
    skips = []
    for width in widths[:-1]:
        skips.append(block(features, width))
        features = keras.layers.MaxPooling2D()(skips[-1])
    features = keras.layers.Dropout(0.1)(block(features, widths[-1]))
    for width, skip in zip(widths[-2::-1], reversed(skips), strict=True):
        features = keras.layers.Concatenate()([keras.layers.UpSampling2D()(features), skip])
        features = block(features, width)
    return keras.Model(images, keras.layers.Conv2D(2, 1, activation="softmax")(features))


def main(folder, epochs=20):
    folder = Path(folder)
    (train, steps), (validation, validation_steps) = (batches(folder / s) for s in ("train", "val"))
    model = unet()
    model.compile(keras.optimizers.Adam(3e-3), "categorical_crossentropy", metrics=["accuracy"])
    return fit_robust(  # In place of `model.fit(`.
        model,
        train,
        epochs=int(epochs),
        steps_per_epoch=steps,
        validation_data=validation,
        validation_steps=validation_steps,
        callbacks=[
            keras.callbacks.EarlyStopping(patience=6),
            keras.callbacks.ReduceLROnPlateau(patience=3),
            keras.callbacks.ModelCheckpoint("unet.keras", save_best_only=True),
        ],
    )


if __name__ == "__main__":
    main(*sys.argv[1:]) if len(sys.argv) > 1 else sys.exit(__doc__)
