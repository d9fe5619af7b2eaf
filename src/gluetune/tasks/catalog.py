"""Lists the built-in benchmarks and suites by name."""

from gluetune.tasks.benchmark import Benchmark, Suite
from gluetune.tasks.glue import GLUE
from gluetune.tasks.superglue import SUPERGLUE
from gluetune.tasks.treebank import TREEBANKS

SUITES: dict[str, Suite] = {suite.name: suite for suite in (GLUE, SUPERGLUE)}

BENCHMARKS: dict[str, Benchmark] = {
    benchmark.name: benchmark
    for suite in SUITES.values()
    for benchmark in (*suite.benchmarks, *suite.diagnostics)
} | TREEBANKS


def find(name: str) -> Benchmark | None:
    """Return the benchmark called `glue/sst2`, `sst2`, `SST-2` or the like, or None if there is none.

    Both suites have an RTE, and a bare `rte` means GLUE's.
    """
    wanted = _plain(name)
    for benchmark in BENCHMARKS.values():
        if benchmark.name in TREEBANKS and wanted != benchmark.name:
            continue  # A bare `fine` is likelier to be a user's own folder.
        for spelling in (_plain(benchmark.name), _plain(benchmark.folder)):
            if wanted in (spelling, spelling.partition("/")[2]):
                return benchmark
    return None


def _plain(name: str) -> str:
    return name.casefold().replace("-", "").replace("_", "")
