"""The step as a transaction, and the tests that it must pass."""
