"""The ways in which a folder or an annotation file gives samples. `discovery` tries them."""
