"""The automatic choice of a model and a method."""
