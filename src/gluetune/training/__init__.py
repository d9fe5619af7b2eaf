"""Building a model from a recipe, and training it: the loop, checkpoints and strategies."""
