"""One module for each kind of file that a prediction is written to."""
