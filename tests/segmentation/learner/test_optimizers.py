import keras
import numpy as np
import pytest

from tfrobust import LearnerConfig, create_model
from tfrobust.models import with_input_scaling
from tfrobust.segmentation.learner.optimizers import build_optimizer, peak_rate


@pytest.mark.parametrize(
    ("settings", "classes", "is_fresh", "encoder", "classifier"),
    [
        ({}, 12, True, 1 / 3, 10),
        ({"encoder_weights": "none"}, 3, True, 1, 3),
        ({"optimizer": "sgd"}, 3, True, 1 / 3, 1),
        ({}, 3, False, 1, 1),
    ],
)
def test_each_part_moves_at_its_own_rate(settings, classes, is_fresh, encoder, classifier):
    network = create_model(
        "light_unet",
        num_classes=classes,
        encoder="resnet18",
        encoder_weights=None,
        depth=2,
        filters=2,
    )
    model = with_input_scaling(network, mean=[0] * 3, std=[1] * 3)
    config = LearnerConfig(encoder="resnet18", weight_decay=0, **settings)
    optimizer = build_optimizer(config, 0.01, model if is_fresh else None)
    variables = [
        network.get_layer("encoder").trainable_variables[0],
        network.get_layer("logits").kernel,
        next(layer.kernel for layer in network.layers if hasattr(layer, "kernel")),
    ]
    before = [variable.numpy() for variable in variables]
    optimizer.apply([keras.ops.ones_like(variable) for variable in variables], variables)
    moves = [np.mean(old - new.numpy()) for old, new in zip(before, variables, strict=True)]
    np.testing.assert_allclose(moves[:2] / moves[2], [encoder, classifier], rtol=1e-3)


def test_a_trained_model_gets_a_lower_default_rate():
    assert peak_rate(LearnerConfig(encoder="resnet18"), is_trained=False) == 0.003
    assert peak_rate(LearnerConfig(), is_trained=True) == 0.001
    assert peak_rate(LearnerConfig(learning_rate=0.02), is_trained=True) == 0.02
