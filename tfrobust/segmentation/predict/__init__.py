"""Tiled prediction, and the files in which a trained model is kept."""
