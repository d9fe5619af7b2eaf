"""Rows of benchmarks and of users' tables, and the ways to divide them."""
