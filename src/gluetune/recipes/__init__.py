"""How options and methods are declared, and combined into a recipe. Nothing here imports torch."""
