"""Builds the model, the loss and the input that a configuration asks for."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence

import keras
import numpy as np

from tfrobust.core.liveness import watch
from tfrobust.core.storage import local_copy
from tfrobust.faults import FaultError, UsageError, counted, say
from tfrobust.segmentation.inputs import Augment, Augmentation, Recipe, WindowSource, typical_size
from tfrobust.segmentation.inputs.features import FeatureSource
from tfrobust.segmentation.inputs.volumes import VolumeSource
from tfrobust.segmentation.learner.config import LearnerConfig
from tfrobust.segmentation.learner.data import Data, DataProfile
from tfrobust.segmentation.learner.frozen_encoder import FrozenEncoder
from tfrobust.segmentation.networks import (
    create_loss,
    create_model,
    input_scaling,
    with_input_scaling,
)
from tfrobust.segmentation.networks.encoders.dinov2 import STRIDE
from tfrobust.segmentation.networks.heads import ClassLogits, final_activation, without_activation
from tfrobust.segmentation.networks.preparation import network_of
from tfrobust.segmentation.predict.keras_file import CustomObjects
from tfrobust.segmentation.predict.loading import load_model
from tfrobust.segmentation.tasks import Task, task_of

_SMALLEST_CROP, _LARGEST_CROP, _CROP_STEP = 128, 256, 32
_DEFAULT_PATCH = (32, 64, 64)
_LEAST_SHARE = 0.001
_WINDOWS_TRIED = 8


def build_model(
    config: LearnerConfig,
    profile: DataProfile,
    own: keras.Model | None,
    custom_objects: CustomObjects,
) -> keras.Model:
    """Returns a model from raw pixels to logits: the user's `own`, or one of the zoo."""
    task, channels = task_of(profile.scheme), profile.image_format.channels
    classes = len(task.outputs)
    if profile.scheme.num_classes < 2:
        raise UsageError(f"The masks hold {profile.scheme}. Training needs two: check the masks.")
    initial, trained = config.initial_weights, None
    if initial is not None and not initial.endswith(".h5"):
        trained = load_model(initial, custom_objects=custom_objects)
    scaling = trained and input_scaling(trained)
    if not scaling or len(scaling["mean"]) != channels:
        scaling = {"mean": list(profile.mean), "std": list(profile.std)}
    if not config.standardize:
        scaling = {"mean": [0.0] * channels, "std": [1.0] * channels}
    with _as_usage_error():
        inner = network_of(own) if own is not None else _from_zoo(config, classes, channels)
        scaled = functools.partial(
            with_input_scaling,
            mean=scaling["mean"],
            std=scaling["std"],
            logits_output=config.logits_output,
            average_flips=config.average_flips,
        )
        model = scaled(inner) if own is None else _with_class_logits(inner, scaled, task)
    if model.output.shape[-1] not in (None, classes):
        raise UsageError(
            f"The model gives {counted(model.output.shape[-1], 'logit')} for each pixel, and the "
            f"masks hold {profile.scheme}. Build it with {classes} output channels."
        )
    if initial is not None and trained is None:
        with _as_usage_error():
            inner.load_weights(local_copy(initial))
    elif trained is not None:
        _copy_weights(trained, model, str(initial))
    return model


def build_loss(config: LearnerConfig, data: Data) -> keras.losses.Loss:
    """Returns the configured loss, with its class weights."""
    weights: Sequence[float] | None = None
    if config.class_weights == "auto":
        pixels = np.array(data.task.output_pixels(data.profile.class_pixels))
        shares = np.maximum(pixels / max(pixels.sum(), 1), _LEAST_SHARE)
        weights = np.round((shares / shares.max()) ** -config.class_balance, 4).tolist()
    elif not isinstance(config.class_weights, str):
        weights = config.class_weights
    with _as_usage_error():
        return create_loss(
            config.loss,
            num_classes=len(data.task.outputs),
            class_weights=weights,
            ignore_index=data.ignored_target,
            activation=data.task.activation,
        )


def build_source(
    config: LearnerConfig,
    data: Data,
    model: keras.Model,
    augment: Augment | None = None,
    frozen: FrozenEncoder | None = None,
) -> WindowSource:
    """Returns the training crops of the folder, at a size that `model` takes.

    With a `frozen` encoder, each comes with its features.
    """
    data.require("train")
    assert data.loader is not None
    pairs = data.pairs("train")
    wanted: Sequence[int] = (
        config.crop_size or config.resize or _default_window(typical_size(pairs))
    )
    if config.dims == 3:
        wanted = config.patch_size or _DEFAULT_PATCH
    if frozen is not None:
        wanted = [-(-side // STRIDE) * STRIDE for side in wanted]
    if len(model.input.shape) != config.dims + 2 or (augment and config.dims == 3):
        raise UsageError(
            f"With dims = {config.dims}, give a model of as many, and in 3D no augment."
        )
    recipe = Recipe(
        window=tuple(fixed or n for fixed, n in zip(model.input.shape[1:-1], wanted, strict=True)),
        resize=config.resize,
        resize_from=config.resize_from,
        crops=config.crops_per_image,
        rare_share=config.rare_class_share,
        multiple=config.batch_size,  # A short batch would skew the normalisation statistics.
        augmentation=Augmentation(
            flip_horizontal=config.flip_horizontal,
            flip_vertical=config.flip_vertical,
            rotation=config.rotation,
            scale=config.scale,
            colour=config.colour,
        ),
        seed=config.seed,
        augment=augment,
        widened=augment is not None or config.dims == 3,
    )
    rejected = {pair: fault for pair, fault in data.rejected.items() if pair.split == "train"}
    parts = data.loader, pairs, recipe, rejected
    if config.dims == 3:
        return VolumeSource(*parts, spacing=config.spacing, store=data.store)
    if frozen is not None:
        return FeatureSource(*parts, features=frozen.features, resized=frozen.preparation.resized)
    source = WindowSource(*parts)
    if augment is not None:
        _refuse_broken_augment(source)
    return source


def _refuse_broken_augment(source: WindowSource) -> None:
    """A function that fails on every window is a bug, which must not be blamed on the files."""
    failure = None
    for draw in source.draws(0)[:_WINDOWS_TRIED]:
        try:
            with watch.reading(source.pair_of(draw).id.files):
                source.sample(draw)
                return
        except FaultError as error:
            if error.fault.code == "input_error":
                failure = error.__cause__
    if failure is not None:
        raise UsageError(
            f"augment fails on each crop ({type(failure).__name__}: {failure}). Give a function "
            "from an (H, W, C) image and an (H, W) mask to the same two."
        ) from failure


def _with_class_logits(
    own: keras.Model, scaled: Callable[..., keras.Model], task: Task
) -> keras.Model:
    """Returns a user's model, scaled, without a last activation and with a logit for each class."""

    def whole(network: keras.Model, **options: bool) -> keras.Model:
        return network if input_scaling(network) else scaled(network, **options)

    if activation := final_activation(whole(own, average_flips=False)):
        own = without_activation(own)
        if final_activation(whole(own, average_flips=False)):
            raise UsageError(
                f"The model ends in a {activation} that cannot be taken off, and training needs "
                "the logits. Remove it: predict(probabilities=True) gives the probabilities."
            )
        say(f"The model ends in a {activation}: the logits are taken from before it")
    model = whole(own)
    is_single = (model.output.shape[-1], len(task.outputs), task.activation) == (1, 2, "softmax")
    if not (activation or is_single):
        return model
    head = ClassLogits(activation=activation, is_single=is_single, dtype="float32", name="logits")
    return keras.Model(model.input, head(model.layers[-1].input), name=model.name)


def _default_window(size: tuple[int, int]) -> tuple[int, int]:
    """Returns half of the shorter side, within limits. A user's own model may need a round size."""
    side = min(max(min(size) / 2, _SMALLEST_CROP), _LARGEST_CROP)
    height, width = (max(round(min(side, n) / _CROP_STEP), 1) * _CROP_STEP for n in size)
    return height, width


def _from_zoo(config: LearnerConfig, classes: int, channels: int) -> keras.Model:
    needs_weights = config.encoder_weights != "none" and config.initial_weights is None
    return create_model(
        config.model,
        num_classes=classes,
        in_channels=channels,
        encoder=config.encoder,
        encoder_weights=_encoder_weights(config.encoder_weights) if needs_weights else None,
        frozen_levels=config.frozen_levels,
        filters=config.filters,
        depth=config.depth,
        dropout=config.dropout,
        dims=config.dims,
        flat_levels=config.flat_levels,
    )


def _encoder_weights(given: str) -> str:
    return given if given == "imagenet" else str(local_copy(given))


def _copy_weights(source: keras.Model, target: keras.Model, name: str) -> None:
    """Copies every weight but those that differ with the number of classes or of bands."""
    pairs = list(zip(source.weights, target.weights, strict=False))
    fitting = [(old, new) for old, new in pairs if old.shape == new.shape]
    if len(source.weights) != len(target.weights) or len(fitting) < len(pairs) - 4:
        raise UsageError(
            f"{name} holds another architecture. Set model, encoder, filters and depth as it "
            "was trained with, or use Learner.from_bundle."
        )
    for old, new in fitting:
        new.assign(old.numpy())
    if fresh := len(pairs) - len(fitting):
        say(f"{counted(fresh, 'weight')} of {name} fit other classes or bands, and start afresh")


@contextlib.contextmanager
def _as_usage_error() -> Iterator[None]:
    try:
        yield
    except (ValueError, OSError) as error:
        raise UsageError(str(error)) from error
