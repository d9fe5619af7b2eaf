"""Building a model from a recipe, the one training loop, and what surrounds it."""
