"""Reads a whole data set in worker processes, and judges every pair."""
