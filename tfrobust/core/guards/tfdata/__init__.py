"""Rebuilds a user's tf.data pipeline with guards. Start at `rewriter.py` and `keyed_dataset.py`."""
