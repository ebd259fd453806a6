"""Encoders: networks that turn an image into features at each of several strides."""
