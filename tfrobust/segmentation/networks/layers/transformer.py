"""A frozen vision transformer with the layout of DINOv2 (Oquab et al., 2023)."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

_GRID = 37  # The side of the learned positions.
_HEAD_WIDTH = 64


@keras.saving.register_keras_serializable("tfrobust")
class VisionTransformer(keras.layers.Layer):
    """Gives, for each patch of an image, the normalised tokens of some blocks side by side.

    Args:
        width: The length of a token.
        taken: The blocks whose tokens are given, counted from 1. The last is the deepest.
        patch: The side of a patch. The height and the width of an image are multiples of it.
    """

    def __init__(self, *, width: int, taken: Sequence[int], patch: int, **options: Any) -> None:
        super().__init__(**options | {"trainable": False})
        self.width, self.taken, self.patch = width, tuple(taken), patch

    def build(self, input_shape: Any) -> None:
        width, wide = self.width, 4 * self.width
        block = [(width, 3 * width), (3 * width,), (width, width), (width,)]
        block += [(width, wide), (wide,), (wide, width), (width,)]
        shapes = [(self.patch, self.patch, input_shape[3], width), (_GRID, _GRID, width)]
        shapes += [(width,)] * 3 + block * self.taken[-1]
        for shape in shapes:
            self.add_weight(shape, keras.initializers.RandomNormal(0, 0.02), trainable=False)

    def call(self, images: tf.Tensor) -> tf.Tensor:
        kernel, positions, first, gamma, beta, *blocks = (
            tf.cast(each, images.dtype) for each in self.weights
        )
        pixels = tf.nn.space_to_depth(images, self.patch)
        patches = tf.matmul(pixels, tf.reshape(kernel, [-1, self.width]))
        batch, rows, columns = (patches.shape[n] or tf.shape(patches)[n] for n in range(3))
        patches += _bicubic(_bicubic(positions, rows), columns)
        tokens = tf.reshape(patches, [batch, rows * columns, self.width])
        tokens = tf.concat([tf.zeros_like(tokens[:, :1]) + first, tokens], 1)
        count, found = rows * columns + 1, []
        tokens = tf.reshape(tokens, [-1, self.width])
        for number in range(self.taken[-1]):
            tokens = self._block(tokens, count, *blocks[8 * number : 8 * number + 8])
            if number + 1 in self.taken:
                found.append(_normalised(tokens) * gamma + beta)
        width = self.width * len(found)
        joined = tf.reshape(tf.concat(found, 1), [batch, count, width])[:, 1:]
        return tf.reshape(joined, [batch, rows, columns, width])

    def compute_output_shape(self, input_shape: Any) -> Any:
        sides = (side and side // self.patch for side in input_shape[1:3])
        return input_shape[0], *sides, self.width * len(self.taken)

    def get_config(self) -> dict[str, Any]:
        own = {"width": self.width, "taken": list(self.taken), "patch": self.patch}
        return {**super().get_config(), **own}

    def _block(self, tokens: tf.Tensor, count: Any, *weights: tf.Tensor) -> tf.Tensor:
        """The scales of normalisation, attention and each branch are folded into the weights."""

        def dense(inputs: tf.Tensor, number: int) -> tf.Tensor:
            return tf.nn.bias_add(tf.matmul(inputs, weights[2 * number]), weights[2 * number + 1])

        heads = [-1, count, 3 * self.width // _HEAD_WIDTH, _HEAD_WIDTH]
        parts = tf.transpose(tf.reshape(dense(_normalised(tokens), 0), heads), [0, 2, 1, 3])
        queries, keys, values = tf.split(parts, 3, axis=1)
        mixed = tf.matmul(tf.nn.softmax(tf.matmul(queries, keys, transpose_b=True)), values)
        tokens += dense(tf.reshape(tf.transpose(mixed, [0, 2, 1, 3]), [-1, self.width]), 1)
        hidden = dense(_normalised(tokens), 2)
        return tokens + dense(0.5 * hidden * (1 + tf.math.erf(hidden * 0.5**0.5)), 3)


def _normalised(tokens: tf.Tensor) -> tf.Tensor:
    centred = tf.cast(tokens, tf.float32)
    centred -= tf.reduce_mean(centred, -1, keepdims=True)
    spread = tf.reduce_mean(tf.square(centred), -1, keepdims=True)
    return tf.cast(centred * tf.math.rsqrt(spread + 1e-6), tokens.dtype)


def _bicubic(grid: tf.Tensor, length: Any) -> tf.Tensor:
    """Resizes the first axis as PyTorch does, and swaps it with the second."""
    step = _GRID / tf.cast(length, tf.float32)
    centres = (tf.cast(tf.range(length), tf.float32)[:, None] + 0.5) * step - 0.5
    places = list(range(-2, _GRID + 2))
    gap = tf.abs(centres - tf.constant(places, tf.float32))
    near, far = (1.25 * gap - 2.25) * gap * gap + 1, -0.75 * (((gap - 5) * gap + 8) * gap - 4)
    taps = tf.where(gap <= 1, near, far * tf.cast(gap < 2, tf.float32))
    rows = tf.gather(grid, [min(max(place, 0), _GRID - 1) for place in places])
    resized = tf.matmul(tf.cast(taps, grid.dtype), tf.reshape(rows, [len(places), -1]))
    return tf.transpose(tf.reshape(resized, [length, -1, grid.shape[2]]), [1, 0, 2])
