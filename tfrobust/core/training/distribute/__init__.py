"""Strategies, replicas, and how workers agree."""
