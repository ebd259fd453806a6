"""The U-Net zoo, its encoders, losses and metric. Importing this loads TensorFlow.

Bad arguments raise `ValueError`, with the cause and the remedy.
"""

from tfrobust.segmentation.networks.layers.resampling import DOUBLED_SIZE
from tfrobust.segmentation.networks.losses import create_loss
from tfrobust.segmentation.networks.metrics import MeanIoU
from tfrobust.segmentation.networks.scaling import input_scaling, with_input_scaling
from tfrobust.segmentation.networks.zoo import create_model, list_models

__all__ = [
    "DOUBLED_SIZE",
    "MeanIoU",
    "create_loss",
    "create_model",
    "input_scaling",
    "list_models",
    "with_input_scaling",
]
