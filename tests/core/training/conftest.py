import tensorflow as tf

from tests.core.storage.s3 import s3  # noqa: F401

# This must come before any operation, so it is done while the tests are collected.
tf.config.set_logical_device_configuration(
    tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 2
)
