"""The rescue of a tf.data pipeline that is already built."""
