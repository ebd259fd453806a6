import contextlib
import dataclasses

import huggingface_hub
import keras
import numpy as np
import pytest
import safetensors.numpy
from PIL import Image

from tests.conftest import REPOSITORY
from tfrobust import create_model, export_onnx, load_model, onnx_backend
from tfrobust.segmentation.networks.encoders.applications import APPLICATIONS
from tfrobust.segmentation.networks.encoders.dinov2 import DINOV2
from tfrobust.serving import save_model

# From timm 1.0.32 with features_only=True and in_chans=1, for each level: the mean, and the
# sum over the channels of the bottom left pixel, where a fault in the padding would show.
TIMM = {
    "resnet18": [
        (1.3555, 86.7386),
        (1.95894, 160.6706),
        (1.1412, 195.7707),
        (1.03735, 333.0677),
        (0.17799, 121.9102),
    ],
    "resnet50": [
        (3.13396, 204.7438),
        (0.68672, 186.381),
        (1.22353, 710.6155),
        (0.7716, 731.2767),
        (0.05244, 11.4638),
    ],
}


def encoder(name="resnet18", **options):
    return create_model("light_unet", num_classes=2, encoder=name, **options).get_layer("encoder")


@contextlib.contextmanager
def skipped_if_offline():
    try:
        yield
    except ValueError as error:
        if "Cannot download" not in str(error):
            raise
        pytest.skip("the weights cannot be downloaded")


def test_features_match_transformers():
    """These are of `Dinov2Model` in transformers: blocks 6 and 12, after its last normalisation."""
    with skipped_if_offline():
        layer = DINOV2["dinov2_small"].transformer(3, "imagenet", patch=14)
    y, x = np.mgrid[:70, :98]
    image = np.dstack([np.sin(x / 7 + y / 11), np.cos(x * y / 300), np.sin(y / 5) * np.cos(x / 13)])
    features = np.asarray(layer(image[None].astype("f")))[0]
    expected = [
        [0.7201, -0.906, -0.3446, -0.157],
        [0.6089, -0.7416, 0.0324, 1.5477],
        [0.7723, -1.4368, 0.0044, -1.619],
    ]
    np.testing.assert_allclose(
        features[[0, 2, 4], [0, 3, 6]][:, [0, 200, 384, 767]], expected, atol=2e-3
    )


@pytest.mark.parametrize("name", TIMM)
def test_features_match_timm(name):
    with skipped_if_offline():
        model = encoder(name, in_channels=1)
    with Image.open(REPOSITORY / "samples/nuclei/images/nuclei_00.png") as file:
        image = (np.asarray(file.convert("L"), "float32")[None, :75, :101, None] - 20) / 30
    summary = [(np.mean(level), np.sum(level[0, -1, 0])) for level in model(image)]
    np.testing.assert_allclose(summary, TIMM[name], rtol=1e-3)


@pytest.fixture(scope="module")
def weights_file(tmp_path_factory):
    """Random weights for the first two levels of resnet18."""
    random, stored = np.random.default_rng(0), {}
    for place in "", "layer1.0.", "layer1.1.":
        for number in (1, 2) if place else (1,):
            shape = (64, 64, 3, 3) if place else (64, 3, 7, 7)
            stored[f"{place}conv{number}.weight"] = random.normal(0, 0.05, shape).astype("f")
            for part in "weight", "bias", "running_mean", "running_var":
                stored[f"{place}bn{number}.{part}"] = random.uniform(0.5, 1, 64).astype("f")
    path = tmp_path_factory.mktemp("weights") / "model.safetensors"
    safetensors.numpy.save_file(stored, path)
    return path


def test_a_grey_image_gives_the_same_features_in_any_number_of_channels(weights_file):
    grey = np.random.default_rng(0).normal(size=(1, 12, 12, 1))
    features = [
        encoder(in_channels=count, depth=2, encoder_weights=weights_file)(grey.repeat(count, -1))[1]
        for count in (3, 1, 2, 5)
    ]
    for other in features[1:]:
        np.testing.assert_allclose(other, features[0], atol=1e-3)


def test_frozen_levels_stay_frozen_after_cloning():
    model = encoder(depth=2, encoder_weights=None, frozen_levels=1)
    for each in model, type(model).from_config(model.get_config()):
        assert len(each.trainable_weights) == 4 * 3


@pytest.mark.parametrize("content", [None, b"not weights"])
def test_an_unreadable_file(tmp_path, content):
    path = tmp_path / "weights.pth"
    if content:
        path.write_bytes(content)
    with pytest.raises(ValueError, match=r"Cannot read .* timm/resnet18\.a1_in1k"):
        encoder(depth=2, encoder_weights=path)


def test_weights_of_another_network(weights_file):
    with pytest.raises(ValueError, match="another network"):
        encoder("resnet50", depth=2, encoder_weights=weights_file)


def test_no_network_says_how_to_supply_the_file(monkeypatch):
    def offline(*_):
        raise ConnectionError

    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda *_: None)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", offline)
    with pytest.raises(ValueError, match=r"model\.safetensors on another machine.*encoder_weights"):
        encoder(depth=2)


def own_encoder(strides=(2, 2, 2), channels=3):
    levels = [keras.Input((None, None, channels))]
    for stride in strides:  # Pooling without padding, which rounds an odd size down.
        pooled = keras.layers.MaxPooling2D(stride)(levels[-1])
        levels.append(keras.layers.Conv2D(4, 3, padding="same")(pooled))
    return keras.Model(levels[0], levels[1:])


def test_your_own_encoder_keeps_its_weights_and_takes_any_size():
    own = own_encoder()
    model = create_model("fpn", num_classes=2, encoder=own, filters=2, frozen_levels=1)
    assert model(np.ones((1, 5, 19, 3))).shape == (1, 5, 19, 2)
    assert model.get_layer("encoder").weights[0] is own.weights[0]
    assert len(model.get_layer("encoder").trainable_weights) == 4


def test_a_model_on_an_application_reloads_and_exports(tmp_path):
    options = {"encoder": "mobilenet_v2", "encoder_weights": None, "depth": 2, "frozen_levels": 1}
    model = create_model("light_unet", num_classes=2, in_channels=1, filters=2, **options)
    save_model(model, tmp_path / "model.keras")
    loaded = load_model(tmp_path / "model.keras")
    assert 0 < len(loaded.trainable_weights) == len(model.trainable_weights)
    export_onnx(loaded, tmp_path / "model.onnx")
    images = np.random.default_rng(0).normal(size=(1, 7, 10, 1)).astype("float32")
    [logits] = onnx_backend.run_model(tmp_path / "model.onnx", images)
    np.testing.assert_allclose(logits, model(images), atol=1e-5)


@pytest.mark.parametrize(
    ("options", "message"), [({"strides": (4, 2)}, "at strides 2, 4"), ({"channels": 1}, "takes")]
)
def test_your_own_encoder_is_checked(options, message):
    with pytest.raises(ValueError, match=message):
        encoder(own_encoder(**options))


@pytest.mark.parametrize("name", APPLICATIONS)
def test_an_application_is_given_what_its_own_preprocessing_gives(name):
    mean, std = np.array([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]]) * 255
    for bands in 3, 1:
        standardised = np.random.default_rng(0).normal(size=(1, 2, 2, bands))
        images = keras.Input((None, None, bands))
        got = keras.Model(images, APPLICATIONS[name]._scaled(images))(standardised)
        expected = APPLICATIONS[name].preprocess(standardised * std + mean)
        np.testing.assert_allclose(got, expected, atol=1e-3)


def test_an_application_without_a_network_or_a_file_says_what_to_do(tmp_path):
    def offline(**_):
        raise Exception("URL fetch failure")

    with pytest.raises(ValueError, match=r"Cannot download .*encoder_weights"):
        dataclasses.replace(APPLICATIONS["vgg16"], network=offline)._loaded("imagenet")
    with pytest.raises(ValueError, match=r"Cannot read .*encoder_weights"):
        encoder("vgg16", encoder_weights=tmp_path / "absent.h5")
