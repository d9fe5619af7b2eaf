"""Tasks by arms by seeds, from one file, on one device or many machines."""
