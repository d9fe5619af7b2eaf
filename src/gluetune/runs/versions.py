"""The software that made a run."""

import platform
from importlib.metadata import version


def versions() -> dict[str, str]:
    """Return the installed versions of Python and of the packages that decide a run's results."""
    packages = ("gluetune", "torch", "transformers", "tokenizers", "numpy")
    return {"python": platform.python_version()} | {name: version(name) for name in packages}
