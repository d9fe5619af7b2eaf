"""The forms in which labelling tools and data sets keep labelled text, with one reader to a file.

`known.py` lists those that are found in a table's columns. fastText is found in a file's lines, and
a folder per class and parallel files in a folder's contents.
"""
