"""Readouts, which tokenise a task's examples for a backbone and turn its outputs into answers."""
