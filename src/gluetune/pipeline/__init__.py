"""What the commands do, from validated arguments to a finished run.

Start at `run.py`, which says what one training run does, in order. Before it, `launch.py` validates the
arguments (`validate.py`), reads and splits the data (`splits.py`) and opens the run's folder
(`destination.py`), all without importing torch. `evaluate.py`, `predict.py` and `ensemble.py` use
finished runs.
"""
