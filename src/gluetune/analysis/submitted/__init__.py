"""Predictions that arrive as files, from `predict` or from any other tool.

Nothing here reads a gold label. Errors quote only the file, the ids and the task's declaration, so they
are safe to show to someone who must not see the labels.
"""

from gluetune.analysis.submitted.archive import Submission, official_file
from gluetune.analysis.submitted.table import read_submitted, read_submitted_splits

__all__ = ["Submission", "official_file", "read_submitted", "read_submitted_splits"]
