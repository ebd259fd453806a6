"""From masks to classes: the scheme of a data set, and the reading of one mask under it."""
