"""The toolkit that goes from folders of images and masks to a deployed model."""
