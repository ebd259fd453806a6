"""Pictures and self-contained HTML pages. Nothing here loads TensorFlow."""
