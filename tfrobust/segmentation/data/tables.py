"""Escapes the cells of the tables that a run writes."""

from tfrobust.core.storage.tables import as_cell

__all__ = ["as_cell"]
