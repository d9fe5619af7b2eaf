"""The table of methods that the conformance tests run over, with one module per family of methods."""

import importlib
import pkgutil

_FAMILIES = [importlib.import_module(f"{__name__}.{found.name}") for found in pkgutil.iter_modules(__path__)]

#: By method, the family of models that it is tested on, and the options with which it fits eight rows from
#: random weights.
METHODS = {method: row for family in _FAMILIES for method, row in family.METHODS.items()}
#: CUDA rounds differently, and these two then need more steps to fit the rows.
CUDA_STEPS = {"agzo": 120, "lm-cppf": 80}
#: These hold in every test: `options`; how many `tasks` and copies of the task as a `source`; a `teacher` of
#: the same family; the `labels` of the checkpoint; and a tiny `paraphraser`.
ALWAYS = {"options", "tasks", "source", "teacher", "labels", "paraphraser"}
