"""Makes any Keras training survive faults. Nothing here knows about images."""
