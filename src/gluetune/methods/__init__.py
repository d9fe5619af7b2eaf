"""The methods, in one package for each family, whose `__init__` declares them without importing torch."""
