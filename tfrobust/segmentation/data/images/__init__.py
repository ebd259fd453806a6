"""Work on the pixels of an image: converting, scaling, resizing, comparing and showing them."""
