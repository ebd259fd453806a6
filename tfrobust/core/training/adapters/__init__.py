"""Adapters, one for each kind of input. Each yields batches, with their samples' identities."""
