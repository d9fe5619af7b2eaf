"""Scores and their uncertainty, as pure functions of saved predictions."""
