"""A user's own model, metrics and augmentation."""

import csv
import json

import keras
import numpy as np
import pytest
from keras import layers

from tests.segmentation.inputs.folders import write_folder
from tfrobust import Learner, LearnerConfig, UsageError, create_model, load_model
from tfrobust.segmentation.learner import assembly
from tfrobust.segmentation.networks.scaling import own_scaling
from tfrobust.serving import read_bundle

PIXELS = np.random.default_rng(0).normal(size=(1, 8, 8, 3)).astype("float32")


@pytest.fixture(scope="module")
def learner_of(tmp_path_factory):
    """Builds learners that share the survey of one folder of three classes."""
    config = LearnerConfig(data=write_folder(tmp_path_factory.mktemp("data"), 6), crop_size=16)
    data = Learner(config)._data

    def build(settings=None, **parts):
        learner = Learner(config.replace(**settings or {}), **parts)
        learner._found = data
        return learner

    return build


def chain(*steps, size=None):
    images = features = keras.Input((size, size, 3))
    for step in steps:
        features = step(features)
    return keras.Model(images, features)


class Subclassed(keras.Model):
    def __init__(self):
        super().__init__()
        self.head = layers.Conv2D(3, 1, activation="softmax")

    def call(self, images):
        return self.head(images)


HEADS = {
    "fused": lambda: chain(layers.Conv2D(3, 1, activation="softmax")),
    "layer": lambda: chain(layers.Conv2D(3, 1), layers.Softmax()),
    "sequential": lambda: keras.Sequential([layers.Conv2D(3, 1), layers.Activation("softmax")]),
    "nested": lambda: chain(chain(layers.Conv2DTranspose(3, 1, activation="softmax"))),
    "sigmoid": lambda: chain(layers.Conv2D(3, 1, activation="sigmoid")),
}


@pytest.mark.parametrize("name", HEADS)
def test_the_logits_are_taken_from_before_a_last_activation(learner_of, name, capsys):
    own, activation = HEADS[name](), "sigmoid" if name == "sigmoid" else "softmax"
    model = learner_of({"standardize": False}, model=own).model
    assert f"ends in a {activation}" in capsys.readouterr().err
    assert np.min(model(PIXELS)) < 0
    activated = keras.activations.get(activation)(model(PIXELS))
    np.testing.assert_allclose(activated, own(PIXELS), atol=1e-6)
    assert [id(each) for each in model.weights] == [id(each) for each in own.weights]


@pytest.mark.parametrize(
    "build", [Subclassed, lambda: chain(layers.Conv2D(3, 1), keras.ops.softmax)]
)
def test_an_activation_that_cannot_be_taken_off_is_refused(learner_of, build):
    with pytest.raises(UsageError, match=r"ends in a softmax .* Remove it"):
        _ = learner_of(model=build()).model


def test_one_channel_is_refused_for_three_classes(learner_of):
    with pytest.raises(UsageError, match="1 logit for each pixel"):
        _ = learner_of(model=chain(layers.Conv2D(1, 1))).model


@pytest.mark.parametrize("from_logits", [False, True])
def test_a_loss_gets_the_outputs_that_it_was_written_for(learner_of, from_logits):
    own, masks = HEADS["fused"](), np.ones((1, 8, 8), "int32")
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=from_logits)
    learner = learner_of({"standardize": False}, model=own, loss=loss)
    got = learner._own.loss_for(learner.model)(masks, learner.model(PIXELS))
    assert float(got) == pytest.approx(-np.log(own(PIXELS)[..., 1]).mean(), 1e-5)


@pytest.mark.parametrize(
    "steps",
    [
        lambda: [layers.RandomFlip(), layers.Rescaling(1 / 255)],
        lambda: [keras.Sequential([layers.Normalization(mean=1, variance=9)])],
        lambda: [layers.Lambda(lambda x: x / 255)],
        lambda: [lambda x: x / 255],
    ],
)
def test_a_model_that_scales_its_input_is_given_raw_pixels(learner_of, steps):
    own = chain(*steps(), layers.Conv2D(3, 1))
    learner = learner_of(model=own)
    np.testing.assert_allclose(learner.model(PIXELS), own(PIXELS), atol=1e-6)
    assert "scales its own input" in learner.plan()


class Preprocessing(keras.Model):
    def __init__(self, before=lambda x: x, after=lambda x: x):
        super().__init__()
        self.before, self.head, self.after = before, layers.Conv2D(3, 1), after

    def call(self, images):
        return self.after(self.head(self.before(images)))


@pytest.mark.parametrize(
    "before", [lambda x: x / 255, lambda x: (x[..., ::-1] - 127.5) * (1 / 127.5)]
)
def test_scaling_inside_a_subclassed_call_is_seen(learner_of, before):
    own = Preprocessing(before)
    learner = learner_of(model=own)
    np.testing.assert_allclose(learner.model(PIXELS), own(PIXELS), atol=1e-6)
    assert "in Preprocessing.call" in learner.plan()


def test_a_callback_that_sets_the_rate_is_not_undone_by_the_decay(learner_of):
    halving = keras.callbacks.ReduceLROnPlateau()
    assert learner_of(callbacks=[halving])._own.decay(0.9) == 1
    assert learner_of(callbacks=[halving], schedule=abs)._own.decay is abs
    assert learner_of(callbacks=[keras.callbacks.EarlyStopping()])._own.decay is None


def test_other_models_are_given_standardised_pixels():
    assert not own_scaling(Preprocessing(after=lambda x: x / 255))
    assert not own_scaling(Preprocessing(lambda x: x * 2 + x * x))
    application = {"encoder": "mobilenet_v2", "encoder_weights": None, "depth": 2}
    assert not own_scaling(create_model("light_unet", num_classes=2, **application))
    assert not own_scaling(chain(layers.Conv2D(3, 1), layers.Rescaling(2)))
    assert not own_scaling(chain(layers.Lambda(lambda x: x[..., ::-1]), layers.Conv2D(3, 1)))


def test_scaling_twice_on_purpose_is_kept_with_a_warning(learner_of, capsys):
    learner = learner_of(
        {"standardize": True}, model=chain(layers.Rescaling(1), layers.Conv2D(3, 1))
    )
    assert "standardize=true (yours)" in learner.plan()
    assert "Set standardize = false" in capsys.readouterr().err


@pytest.mark.slow
def test_a_tutorials_binary_model_trains_with_own_metrics_and_augmentation(tmp_path):
    def foreground(masks, probabilities):
        return keras.ops.cast(masks == 1, "float32")

    def augment(image, mask, random):
        seen.append(random.random())
        return image[::-1] * 1.0, mask[::-1]

    seen, data = [], write_folder(tmp_path / "data", 10)
    own = chain(layers.Rescaling(1 / 40, -2), layers.Conv2D(1, 1, activation="sigmoid"))
    settings = {"epochs": 3, "crop_size": 16, "learning_rate": 0.3, "batch_size": 4}
    config = LearnerConfig(data=data, out=tmp_path / "run", binary=True, **settings)
    metrics = [keras.metrics.BinaryAccuracy(), foreground]
    learner = Learner(config, model=own, metrics=metrics, augment=augment)
    learner.train()

    scores = json.loads((tmp_path / "run/metrics.json").read_text())
    assert scores["mean_iou"] > 0.9
    assert scores["own"]["binary_accuracy"] == pytest.approx(scores["pixel_accuracy"], abs=1e-5)
    masks = [each.mask for each in learner.predict_dataset()]
    assert scores["own"]["foreground"] == pytest.approx(np.mean(masks))
    assert learner.validate()["own"] == scores["own"]
    with (tmp_path / "run/history.csv").open() as history:
        assert {"foreground", "val_binary_accuracy"} < set(next(csv.reader(history)))
    assert len(set(seen)) > 50
    stored = LearnerConfig.from_toml(tmp_path / "run/config.toml")
    assert (stored.standardize, stored.flip_horizontal, stored.colour) == (False, False, 0)

    image = next(learner.predict_dataset()).image[None].astype("float32")
    exported = read_bundle(tmp_path / "run").predictor("onnx").predict(image, probabilities=True)
    np.testing.assert_allclose(exported[..., 1:], own(image), atol=1e-4)
    np.testing.assert_allclose(load_model(tmp_path / "run")(image), learner.model(image))


def test_a_keras_metric_does_not_count_ignored_pixels(learner_of):
    accuracy = keras.metrics.SparseCategoricalAccuracy()
    learner = learner_of(model=chain(layers.Conv2D(3, 1)), metrics=[accuracy])
    [metric] = learner._own.metrics_for(learner.model, 255)
    metric.update_state(
        np.array([[[1, 2, 255, 255]]]), np.eye(3, dtype="f")[None, None, [1, 0, 0, 0]]
    )
    assert float(metric.result()) == 0.5


@pytest.mark.parametrize(
    ("metrics", "message"),
    [(["accuracy"], "Give a list of Keras metrics"), ([max, max], "named max already")],
)
def test_unusable_metrics_are_refused(metrics, message):
    with pytest.raises(UsageError, match=message):
        Learner(LearnerConfig(), metrics=metrics)


@pytest.mark.parametrize(
    ("augment", "message"),
    [
        (lambda image, mask: image, "returned a ndarray"),
        (lambda image, mask: (image[:4], mask[:4]), "must keep them"),
        (lambda image, mask: (image, mask + 0.5), "blended"),
        (lambda image: image, "TypeError"),
    ],
)
def test_a_broken_augment_is_not_blamed_on_the_files(learner_of, augment, message):
    learner = learner_of(model=chain(layers.Conv2D(3, 1)), augment=augment)
    with pytest.raises(UsageError, match=message):
        learner.plot_batch()
    assert not list(learner.faults)


def test_augment_cannot_change_the_cached_pixels(learner_of):
    def erase(image, mask):
        image[:], mask[:] = 0, 0
        return image, mask

    learner = learner_of(model=chain(layers.Conv2D(3, 1)), augment=erase)
    model, data = learner.model, learner._data
    source = assembly.build_source(learner.config, data, model, erase)
    assert not any(source.sample(draw).value[0].any() for draw in source.draws(0))
    assert all(data.loader.load(each.pair).image[..., 0].all() for each in data.pairs("train"))
