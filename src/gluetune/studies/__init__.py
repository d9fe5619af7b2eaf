"""Studies, which train every arm of a TOML file on every task with every seed, and compare the arms.

`study.py` tells the whole story. `design.py` reads the file, `plan.py` works out which runs are missing, and
`local.py` or `ray.py` trains them.
"""
