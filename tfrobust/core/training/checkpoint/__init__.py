"""Saves the whole state of a run, and brings it back."""
