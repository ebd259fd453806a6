"""A convolution whose gradients take TensorFlow's faster CPU kernels."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf


@keras.saving.register_keras_serializable("tfrobust")
class FastConv2D(keras.layers.Conv2D):
    """`Conv2D` with the same values and gradients, which trains faster on a CPU."""

    def call(self, inputs: Any, training: bool | None = None) -> Any:
        is_plain = (
            (self.kernel_size, self.strides, self.dilation_rate) == ((3, 3), (1, 1), (1, 1))
            and (self.padding, self.groups, self.use_bias) == ("same", 1, False)
            and self.data_format == "channels_last"
        )
        if not (training and is_plain and on_cpu()):
            return super().call(inputs)
        return self.activation(_convolve(inputs, tf.cast(self.kernel, inputs.dtype)))


def on_cpu() -> bool:
    """Returns whether there is no accelerator, on which TensorFlow's own gradients are best."""
    return all(device.device_type == "CPU" for device in tf.config.list_logical_devices())


@tf.custom_gradient
def _convolve(images: tf.Tensor, kernel: tf.Tensor) -> tuple[tf.Tensor, Callable[..., Any]]:
    def gradient(above: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        # The stock gradient of the input works image by image, which is slow for small maps.
        of_images = tf.nn.conv2d(above, _mirrored(kernel), 1, "SAME")
        # That of the kernel unfolds its first argument ninefold, so give it the narrower one.
        if kernel.shape[2] > kernel.shape[3]:
            return of_images, _mirrored(_correlate(above, images))
        return of_images, _correlate(images, above)

    return tf.nn.conv2d(images, kernel, 1, "SAME"), gradient


def _mirrored(kernel: tf.Tensor) -> tf.Tensor:
    """Returns the kernel of the transposed convolution."""
    return tf.transpose(tf.reverse(kernel, [0, 1]), [0, 1, 3, 2])


def _correlate(images: tf.Tensor, above: tf.Tensor) -> tf.Tensor:
    shape = [3, 3, images.shape[3], above.shape[3]]
    return tf.compat.v1.nn.conv2d_backprop_filter(images, shape, above, [1, 1, 1, 1], "SAME")
