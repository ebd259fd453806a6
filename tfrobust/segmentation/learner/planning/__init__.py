"""Chooses the settings that the user left open. `rules.py` holds every rule."""
