"""A compiled model of the first release, with every kind of layer. Never regenerate it."""

from pathlib import Path

import keras
import numpy as np
import pytest

from tfrobust import load_model

STORED = Path(__file__).parent / "models_1"
IMAGES = np.arange(35, dtype="float32").reshape(1, 5, 7, 1) * 7 % 50


def test_every_layer_loads_though_its_module_has_moved():
    logits = load_model(STORED / "every_layer.keras")(IMAGES)
    np.testing.assert_allclose(logits, np.load(STORED / "every_layer_logits.npy"), atol=1e-3)


def test_keras_itself_loads_the_layers_the_loss_and_the_metric():
    import tfrobust.models  # noqa: F401  Registers them.

    model = keras.saving.load_model(STORED / "every_layer.keras")
    scores = model.evaluate(IMAGES, IMAGES[..., 0] > 25, verbose=0)
    assert scores == pytest.approx([0.41701, 0.37037], abs=1e-3)
