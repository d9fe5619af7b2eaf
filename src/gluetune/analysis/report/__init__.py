"""The `report` command, which shows a run as one self-contained HTML page without scripts.

Users' text is set only by the templates, which escape it, and never by Matplotlib. So it cannot be
taken for markup or mathtext, and the browser finds a font for it in any script.
"""
