"""From the folders that a user names to pairs."""
