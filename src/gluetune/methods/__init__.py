"""One folder per family of methods. Its `__init__` declares them without importing torch."""
