"""The software that made a run."""

import platform
from importlib.metadata import version


def versions() -> dict[str, str]:
    packages = ("gluetune", "torch", "transformers", "tokenizers", "numpy")
    return {"python": platform.python_version()} | {name: version(name) for name in packages}
