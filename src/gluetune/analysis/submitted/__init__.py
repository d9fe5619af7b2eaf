"""Reads files of predictions from `predict` or any other tool, and writes the official submission files.

The readers see no gold label. Their errors quote only the file, the ids and the task's declaration, so they
are safe to show to someone who must not see the labels.
"""

from gluetune.analysis.submitted.archive import Submission
from gluetune.analysis.submitted.official import official_file
from gluetune.analysis.submitted.table import read_submitted, read_submitted_splits

__all__ = ["Submission", "official_file", "read_submitted", "read_submitted_splits"]
