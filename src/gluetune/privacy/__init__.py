"""Differential privacy accounting: the ε that one run spends, and the total over all runs on a data set."""
