"""The U-Net zoo, its losses and its metric. Importing this loads TensorFlow."""

from tfrobust.segmentation.networks import (
    DOUBLED_SIZE,
    MeanIoU,
    create_loss,
    create_model,
    input_scaling,
    list_models,
    with_input_scaling,
)

__all__ = [
    "DOUBLED_SIZE",
    "MeanIoU",
    "create_loss",
    "create_model",
    "input_scaling",
    "list_models",
    "with_input_scaling",
]
