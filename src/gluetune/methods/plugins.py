"""The code behind each plug-in method, so that a run can tell when that code has been edited."""

import hashlib
import inspect
from collections.abc import Iterable, Mapping
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from gluetune.recipes.spec import Spec


class Source(NamedTuple):
    #: The file that registered the method, as it was then.
    code: bytes
    #: A hash of that file and, if the method's class is defined in another one, of that too.
    digest: str


_sources: dict[str, Source] = {}


def remember(spec: Spec, registering_file: Path | None) -> None:
    """Record the code of a method that is being registered. One typed into a notebook has no file."""
    _sources.pop(spec.name, None)
    if registering_file is None or not registering_file.is_file():
        return
    files = dict.fromkeys([registering_file.resolve(), *_defining_file(spec)])
    # A checkout on Windows changes the line ends, and nothing else.
    contents = [file.read_bytes().replace(b"\r\n", b"\n") for file in files]
    _sources[spec.name] = Source(contents[0], hashlib.sha256(b"".join(contents)).hexdigest()[:16])


def sources(methods: Iterable[str]) -> dict[str, Source]:
    """Return the code of those of `methods` that came from plug-in files."""
    return {method: _sources[method] for method in methods if method in _sources}


def changed(stored_hashes: Mapping[str, str]) -> list[str]:
    """Return the methods whose code is now other than a run's record says."""
    return [name for name, source in sources(stored_hashes).items() if source.digest != stored_hashes[name]]


def _defining_file(spec: Spec) -> list[Path]:
    file = None
    with suppress(TypeError, OSError, ValueError, ImportError):  # A file run by --plugin is no module.
        if isinstance(spec.build, str):
            module = find_spec(spec.build.partition(":")[0])
            file = module.origin if module else None
        elif spec.build is not None:
            file = inspect.getsourcefile(spec.build)
    package = Path(__file__).resolve().parents[1]
    found = [Path(file).resolve()] if file else []
    return [path for path in found if path.is_file() and not path.is_relative_to(package)]
