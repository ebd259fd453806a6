"""One file for each kind of input. Each yields batches, with the identities of their samples."""
