import huggingface_hub
import numpy as np
import pytest
import safetensors.numpy
from PIL import Image

from tests.conftest import REPOSITORY
from tfrobust import create_model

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


@pytest.mark.parametrize("name", TIMM)
def test_features_match_timm(name):
    try:
        model = encoder(name, in_channels=1)
    except ValueError as error:
        if "Cannot download" not in str(error):
            raise
        pytest.skip(f"the weights of {name} cannot be downloaded")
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
