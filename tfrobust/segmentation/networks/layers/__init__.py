"""Keras layers. A saved model finds each by its registered name, wherever its module lies."""
