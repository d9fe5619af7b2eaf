"""A run as one HTML page that loads nothing and runs nothing.

Users' text is set only by the templates, which escape it, and never by Matplotlib. So it cannot be
taken for markup or mathtext, and the browser finds a font for it in any script.
"""

from gluetune.analysis.report.page import render

__all__ = ["render"]
