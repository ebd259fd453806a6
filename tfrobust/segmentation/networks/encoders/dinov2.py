"""DINOv2 as an encoder: frozen tokens at stride 16, and three small convolutions that learn."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping

import numpy as np
from PIL import Image

from tfrobust.segmentation.networks.blocks import Tensor, single_block
from tfrobust.segmentation.networks.encoders.interface import Weights
from tfrobust.segmentation.networks.encoders.pretrained import for_channels, reading_weights
from tfrobust.segmentation.networks.layers.transformer import VisionTransformer

STRIDE = 16

_DETAIL_WIDTHS = (16, 32, 64)
_TOKEN_WIDTH = 128


@dataclasses.dataclass(frozen=True)
class Dinov2:
    """One size of DINOv2, and the repository of its weights."""

    repository: str
    width: int
    taken: tuple[int, ...]
    rounds_up: bool = False

    def build(
        self, *, in_channels: int, depth: int, weights: Weights, frozen: int
    ) -> Callable[[Tensor], list[Tensor]]:
        transformer = self.transformer(in_channels, weights)

        def encode(images: Tensor) -> list[Tensor]:
            levels = [images]
            for width in _DETAIL_WIDTHS:
                levels.append(single_block(levels[-1], width, stride=2))
            tokens = single_block(transformer(images), _TOKEN_WIDTH, 1)
            return [*levels[1:], single_block(tokens, _TOKEN_WIDTH)]

        return encode

    def transformer(
        self, channels: int, weights: Weights, patch: int = STRIDE
    ) -> VisionTransformer:
        """Returns the layer. It was trained on patches of 14 pixels, to which others are shrunk."""
        layer = VisionTransformer(width=self.width, taken=self.taken, patch=patch, name="encoder")
        layer.build((None, None, None, channels))
        if weights is not None:
            with reading_weights(weights, self.repository) as stored:
                layer.set_weights(_converted(stored, channels, patch, self.taken[-1]))
        return layer


DINOV2 = {"dinov2_small": Dinov2("facebook/dinov2-small", 384, (6, 12))}


def _converted(
    stored: Mapping[str, np.ndarray], channels: int, patch: int, blocks: int
) -> list[np.ndarray]:
    """Returns the layer's weights from those of Hugging Face's `Dinov2Model`."""

    def dense(name: str) -> tuple[np.ndarray, np.ndarray]:
        return stored[f"{name}.weight"].T, stored[f"{name}.bias"]

    def after(norm: str, kernel: np.ndarray, bias: np.ndarray) -> list[np.ndarray]:
        gamma, beta = dense(norm)
        return [gamma[:, None] * kernel, beta @ kernel + bias]

    kernel = stored["embeddings.patch_embeddings.projection.weight"].transpose(2, 3, 1, 0)
    identity = Image.fromarray(np.eye(patch, dtype=np.float32))
    shrink = np.asarray(identity.resize((patch, len(kernel)), Image.Resampling.BICUBIC))
    kernel = np.einsum(
        "ai,bj,abcd->ijcd", shrink, shrink, for_channels(kernel, channels), optimize=True
    )
    first, *positions = stored["embeddings.position_embeddings"][0]
    side = round(len(positions) ** 0.5)
    grid = (
        np.reshape(positions, (side, side, -1))
        + stored["embeddings.patch_embeddings.projection.bias"]
    )
    values = [kernel, grid, first + stored["embeddings.cls_token"][0, 0], *dense("layernorm")]
    for block in (f"encoder.layer.{number}" for number in range(blocks)):
        query, key, value = (
            dense(f"{block}.attention.attention.{n}") for n in ("query", "key", "value")
        )
        joined = (
            np.concatenate([q / 8, k, v], -1) for q, k, v in zip(query, key, value, strict=True)
        )
        values += after(f"{block}.norm1", *joined)
        values += [
            each * stored[f"{block}.layer_scale1.lambda1"]
            for each in dense(f"{block}.attention.output.dense")
        ]
        values += after(f"{block}.norm2", *dense(f"{block}.mlp.fc1"))
        values += [
            each * stored[f"{block}.layer_scale2.lambda1"] for each in dense(f"{block}.mlp.fc2")
        ]
    return values
