"""Export of what was built for an accelerator."""

import subprocess
import sys

import keras
import pytest
import tensorflow as tf

from tfrobust import UsageError, export_onnx

UNDER_TPU_STRATEGY = """
import sys
from unittest import mock
import keras, numpy as np, tensorflow as tf
from tensorflow.python.tpu import tpu_system_metadata
cpu = tf.config.list_physical_devices("CPU")[0]
tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
from tfrobust import create_model
from tfrobust import export_onnx
from tfrobust import load_model
from tfrobust.models import with_input_scaling
from tfrobust.serving import Predictor
from tfrobust.serving import save_model

cores = [mock.Mock(device_type="TPU") for _ in range(2)]
for n, core in enumerate(cores):
    core.name = f"/job:localhost/replica:0/task:0/device:TPU:{n}"
resolver = mock.Mock(environment="")
metadata = tpu_system_metadata.TPUSystemMetadata(2, 1, 2, None, cores)
resolver.get_tpu_system_metadata.return_value = metadata
image = np.random.default_rng(0).normal(size=(9, 7, 1)).astype("float32")

class Subclassed(keras.Model):
    def __init__(self):
        super().__init__()
        self.convolution = keras.layers.Conv2D(2, 1)
    def call(self, images):
        return self.convolution(images)

with tf.distribute.TPUStrategy(resolver).scope():
    network = create_model("unet", num_classes=2, in_channels=1, filters=2, depth=1)
    model, own = with_input_scaling(network, mean=[1], std=[2]), Subclassed()
    own(keras.Input((8, 8, 1), batch_size=2))
    export_onnx(own, "own.onnx")
assert isinstance(model.weights[0].value, tf.distribute.DistributedValues)
export_onnx(model, "model.onnx")
save_model(model, "model.keras")
expected = Predictor.from_keras(load_model("model.keras")).predict(image, probabilities=True)
for predictor in Predictor.from_onnx("model.onnx"), Predictor.from_keras(model):
    got = predictor.predict(image, probabilities=True)
    np.testing.assert_allclose(got, expected, atol=1e-5)
"""


@pytest.mark.slow
def test_a_model_of_the_tpu_strategy_exports_saves_and_predicts(tmp_path):
    command = [sys.executable, "-c", UNDER_TPU_STRATEGY]
    done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert done.returncode == 0, done.stderr[-3000:]


@pytest.mark.parametrize("was_enabled", [True, False])
def test_tensor_float_32_is_off_for_the_export_alone(tmp_path, request, was_enabled):
    is_enabled = tf.config.experimental.tensor_float_32_execution_enabled

    class Coarse(keras.Layer):
        """Is off by as much as a GPU would be, while TensorFloat-32 is on."""

        def call(self, inputs):
            return inputs * (1.001 if is_enabled() and tf.executing_eagerly() else 1.0)

    request.addfinalizer(lambda: tf.config.experimental.enable_tensor_float_32_execution(True))
    tf.config.experimental.enable_tensor_float_32_execution(was_enabled)
    model = keras.Sequential([keras.Input((3,)), Coarse()])
    export_onnx(model, tmp_path / "model.onnx")
    with pytest.raises(UsageError, match="fails verification"):
        export_onnx(model, tmp_path / "model.onnx", tolerance=-1)
    assert is_enabled() == was_enabled
