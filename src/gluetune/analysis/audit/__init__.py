"""What can be learned about labelled rows, and found wrong with them, before any training."""
