"""Encoders: networks from an image to a list of its features at strides 2, 4, 8 and so on.

They take pixels of mean 0 and deviation 1. A decoder reads the channels off the features, so any
decoder takes any encoder.
"""

from tfrobust.segmentation.networks.encoders.applications import APPLICATIONS
from tfrobust.segmentation.networks.encoders.dinov2 import DINOV2
from tfrobust.segmentation.networks.encoders.interface import DEEPEST, Encoder, OwnEncoder
from tfrobust.segmentation.networks.encoders.resnet import RESNETS

ENCODERS: dict[str, Encoder] = {**RESNETS, **APPLICATIONS, **DINOV2}

__all__ = ["DEEPEST", "ENCODERS", "Encoder", "OwnEncoder"]
