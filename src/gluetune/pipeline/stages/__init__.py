"""What a method learns from besides its rows: earlier training stages, and teachers. Both are cached.

The pipeline enters at `upstream.py`, which hands the method a stage runner (`runner.py`). The runner turns
each stage into an ordinary run (`plans.py`) on the source's rows (`source_rows.py`), and keeps it in the
cache (`cache.py`).
"""
