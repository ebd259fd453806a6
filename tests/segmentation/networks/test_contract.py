"""What every model of the zoo promises."""

import functools
import itertools
import os
import subprocess
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf

from tfrobust import create_model, export_onnx, list_models, onnx_backend
from tfrobust.models import MeanIoU, create_loss
from tfrobust.segmentation.networks.encoders import ENCODERS
from tfrobust.serving import save_model

CASES = [(name, None, 1 + 3 * (index % 2)) for index, name in enumerate(list_models())]
CASES.append(("light_unet", "resnet18", 4))
DEPTH = 2
if os.environ.get("TFROBUST_FULL_GRID"):  # `make bench-long` sets this.
    CASES, DEPTH = list(itertools.product(list_models(), ENCODERS, [3])), 5

RELOAD = """
import pathlib, sys, numpy, tfrobust
for path in pathlib.Path(sys.argv[1]).glob("*.keras"):
    stored = numpy.load(path.with_suffix(".npz"))
    numpy.testing.assert_allclose(tfrobust.load_model(path)(stored["x"]), stored["y"], atol=1e-5)
    print(path.stem)
"""


def tiny(name, encoder=None, channels=1, **options):
    keras.utils.set_random_seed(0)
    options = {"filters": 4, "depth": 2, "encoder_weights": None, **options}
    return create_model(name, num_classes=3, in_channels=channels, encoder=encoder, **options)


def batch(channels):
    random = np.random.default_rng(0)
    masks = random.integers(0, 3, (2, 3, 4)).repeat(6, 1).repeat(6, 2)[:, :17, :23]
    return (masks[..., None] - 1 + random.normal(0, 0.2, (*masks.shape, channels))).astype(
        "f"
    ), masks


def compiled(model, **options):
    loss = create_loss("cross_entropy+dice", num_classes=3)
    model.compile(keras.optimizers.Adam(0.02), loss, metrics=[MeanIoU(3)], **options)
    return model


def accuracy(model, images, masks):
    return np.mean(np.argmax(model(images), -1) == masks)


@functools.cache
def trained_on_a_batch(case):
    """Returns the model, and that batch."""
    model, (images, masks) = compiled(tiny(*case, depth=DEPTH)), batch(case[2])
    for step in range(1, 81):
        model.train_on_batch(images, masks)
        if step % 20 == 0 and accuracy(model, images, masks) > 0.95:
            break
    return model, images, masks


@pytest.fixture(params=CASES, ids=lambda case: "-".join(map(str, case)))
def trained(request):
    return trained_on_a_batch(request.param)


class TestEveryModel:
    @pytest.mark.sampled(4)
    def test_overfits_one_batch(self, trained):
        assert accuracy(*trained) > 0.95

    @pytest.mark.sampled(4)
    def test_takes_any_size(self, trained):
        model, images, _ = trained
        deeper = tiny(model.name, None, images.shape[-1], depth=3)
        for size in (1, 1), (2, 37), (33, 16):
            pixels = np.ones((1, *size, images.shape[-1]))
            assert model(pixels).shape == deeper(pixels, training=True).shape == (1, *size, 3)

    @pytest.mark.sampled(4)
    def test_onnx_agrees(self, trained, tmp_path):
        model, images, _ = trained
        export_onnx(model, tmp_path / "model.onnx")
        session = onnx_backend.prepare(tmp_path / "model.onnx", runtime="onnxruntime")
        for each in images, images[:1, :1, :2]:
            np.testing.assert_allclose(session.run(each)[0], model(each), rtol=1e-5, atol=1e-4)


@pytest.mark.slow
def test_every_model_reloads_in_a_fresh_process(tmp_path):
    for number, case in enumerate(CASES):
        model, images, _ = trained_on_a_batch(case)
        save_model(model, tmp_path / f"{number}.keras")
        np.savez(tmp_path / f"{number}.npz", x=images, y=model(images))
    done = subprocess.run([sys.executable, "-c", RELOAD, tmp_path], capture_output=True, text=True)
    assert len(done.stdout.split()) == len(CASES), done.stderr


@pytest.mark.parametrize("name", ["unet", "light_unet"])
@pytest.mark.slow
def test_xla_gives_the_same_step(name):
    steps = []
    for jit_compile in False, True:
        model = compiled(tiny(name, depth=1, dropout=0), jit_compile=jit_compile)
        steps.append([model.train_on_batch(*batch(1))[0] for _ in range(3)])
    np.testing.assert_allclose(*steps, rtol=1e-2)


@pytest.mark.parametrize(
    ("name", "policy"), [("unet", "mixed_float16"), ("light_unet", "mixed_bfloat16")]
)
@pytest.mark.slow
def test_mixed_precision_trains_and_exports(name, policy, tmp_path):
    keras.mixed_precision.set_global_policy(policy)
    try:
        model = compiled(tiny(name, depth=1))
    finally:
        keras.mixed_precision.set_global_policy("float32")
    losses = [model.train_on_batch(*batch(1))[0] for _ in range(15)]
    assert losses[-1] < losses[0]
    export_onnx(model, tmp_path / "model.onnx")
    assert model.layers[1].dtype_policy.name == policy
    assert model(batch(1)[0]).dtype == tf.float32


@pytest.mark.slow
def test_mirrored_deterministic_training_repeats_and_exports(tmp_path):
    script = """
import sys, numpy, tensorflow as tf
cpu = tf.config.list_physical_devices("CPU")[0]
tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
tf.config.experimental.enable_op_determinism()
from tests.segmentation.networks.test_contract import *
strategy, weights = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]), []
for _ in range(2):
    with strategy.scope():
        model = compiled(tiny("unet", depth=1))
    model.fit(*batch(1), batch_size=2, epochs=2, shuffle=False, verbose=0)
    weights.append(numpy.concatenate([each.ravel() for each in model.get_weights()]))
assert numpy.isfinite(weights).all() and (weights[0] == weights[1]).all()
assert model.layers[2].moving_mean.numpy().any()
export_onnx(model, sys.argv[1])
"""
    command = [sys.executable, "-c", script, tmp_path / "model.onnx"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("name", list_models())
def test_every_model_takes_an_encoder(name):
    assert tiny(name, "resnet50")(np.ones((1, 9, 14, 1))).shape == (1, 9, 14, 3)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("u-net", {}, "Choose from unet, resunet"),
        ("unet", {"encoder": "vgg"}, "Choose from resnet18, resnet50"),
        ("unet", {"encoder": keras.Sequential()}, "must be a functional model"),
        ("unet", {"filters": 0}, "filters is 0"),
        ("unet", {"frozen_levels": 1}, "Name an encoder"),
    ],
)
def test_bad_arguments(name, options, message):
    with pytest.raises(ValueError, match=message):
        create_model(name, num_classes=2, **options)
