"""Significance tests for the differences between runs' scores, computed from their predictions."""
