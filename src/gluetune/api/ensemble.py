"""The public function `ensemble`."""

from collections.abc import Sequence
from pathlib import Path

from gluetune.analysis.comparison.runs import as_paths
from gluetune.api.run import Run
from gluetune.pipeline.ensemble import write_ensemble
from gluetune.recipes.arguments import PathLike, Runtime
from gluetune.runs.folder import RunFolder


def ensemble(
    *runs: PathLike | Sequence[PathLike], out: PathLike, task: str | None = None, overwrite: bool = False
) -> Run:
    """Join finished runs of one task into a run that averages their probabilities.

    Args:
        runs: Two or more runs.
        out: The ensemble's folder. It keeps a copy of each run.
        task: Among multi-task runs, the task to answer.
        overwrite: Replace the run in `out`.

    Returns:
        A run that predicts, compares and teaches like any other.
    """
    folder = RunFolder(Path(out))
    return Run.opened(folder, write_ensemble(as_paths(*runs), folder, task, overwrite=overwrite), Runtime())
