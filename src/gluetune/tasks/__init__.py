"""Declares what each task asks and how it is scored. Nothing in this package reads a file."""
