"""Computes scores, confidence intervals, comparisons and reports from saved predictions, without torch."""
