"""Compares predictions with masks."""
