"""Finds pretrained weights, and copies timm's into Keras layers."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import huggingface_hub
import keras
import numpy as np
import safetensors
import safetensors.numpy

IMAGENET = "imagenet"

_FILE = "model.safetensors"
_NORMALIZATION_PARTS = ("weight", "bias", "running_mean", "running_var")


def load_timm_weights(
    layers: Sequence[keras.Layer], weights: str | os.PathLike[str], *, repository: str
) -> None:
    """Fills `layers`, which have timm's names, from a file or from the Hub's `repository`."""
    with reading_weights(weights, repository) as stored:
        for layer in layers:
            name = layer.name
            if isinstance(layer, keras.layers.Conv2D):
                kernel = stored[f"{name}.weight"].transpose(2, 3, 1, 0)
                values = [
                    for_channels(kernel, layer.kernel.shape[2]) if name == "conv1" else kernel
                ]
            else:
                values = [stored[f"{name}.{part}"] for part in _NORMALIZATION_PARTS]
            layer.set_weights(values)


@contextlib.contextmanager
def reading_weights(
    weights: str | os.PathLike[str], repository: str
) -> Iterator[dict[str, np.ndarray]]:
    """Yields the arrays of a file or of the Hub's `repository`, and explains a misfit."""
    path = download(repository) if weights == IMAGENET else Path(weights).expanduser()
    remedy = f"Give the {_FILE} of {repository} as encoder_weights."
    try:
        stored = safetensors.numpy.load_file(path / _FILE if path.is_dir() else path)
    except (OSError, TypeError, safetensors.SafetensorError) as error:
        raise ValueError(f"Cannot read the encoder weights {path} ({error}). {remedy}") from error
    try:
        yield stored
    except (KeyError, ValueError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else "a layer does not fit"
        raise ValueError(f"{path} holds weights of another network: {cause}. {remedy}") from error


def download(repository: str) -> Path:
    """Returns the file of a repository's weights, from the cache or else from the Hub."""
    cached = huggingface_hub.try_to_load_from_cache(repository, _FILE)
    if isinstance(cached, str):
        return Path(cached)
    try:
        return Path(huggingface_hub.hf_hub_download(repository, _FILE))
    except Exception as error:  # The Hub's client raises the errors of whichever transport it uses.
        raise ValueError(
            f"Cannot download the weights of {repository} ({type(error).__name__}). Fetch "
            f"https://huggingface.co/{repository}/resolve/main/{_FILE} on another machine and "
            "give its path as encoder_weights, or train without pretrained weights."
        ) from error


def for_channels(kernel: np.ndarray, channels: int) -> np.ndarray:
    """Adapts the first kernel, so that a grey image gives the response that it gives as RGB."""
    stored = kernel.shape[2]
    if channels == stored:
        return kernel
    if channels < stored:
        return np.repeat(kernel.sum(axis=2, keepdims=True), channels, axis=2) / channels
    colours = np.arange(channels) % stored
    return kernel[:, :, colours] / np.bincount(colours)[colours, None].astype(kernel.dtype)
