"""One file for each architecture: a function from images and a `Design` to logits."""
