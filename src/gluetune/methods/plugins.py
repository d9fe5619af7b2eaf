"""Hashing the code of plug-in methods, so that a run can tell when that code has been edited."""

import ast
import hashlib
import inspect
import sys
import sysconfig
from collections.abc import Iterable, Mapping
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from gluetune.recipes.spec import Spec

_PACKAGE = Path(__file__).resolve().parents[1]
_INSTALL_FOLDERS = {"site-packages", "dist-packages"}


class PluginCode(NamedTuple):
    """A plug-in's source code at the time when it registered its method."""

    #: The file that registered the method, as it was then.
    code: bytes
    #: A hash of that file, the file that defines the method's class, and the user's modules that it imports.
    digest: str


_sources: dict[str, PluginCode] = {}


def remember(spec: Spec, namespace: Mapping[str, Any]) -> None:
    """Record the code of a method that the module with this global `namespace` is registering."""
    _sources.pop(spec.name, None)
    file = Path(namespace.get("__file__") or "")
    # A notebook has no file, and a main script changes for many reasons besides the method that it defines.
    if namespace.get("__name__") == "__main__" or not file.is_file():
        return
    files = dict.fromkeys([file.resolve(), *_defining_file(spec), *_imported_files(file)])
    # A checkout on Windows changes the line ends, and nothing else.
    contents = [file.read_bytes().replace(b"\r\n", b"\n") for file in files]
    _sources[spec.name] = PluginCode(contents[0], hashlib.sha256(b"".join(contents)).hexdigest()[:16])


def sources(methods: Iterable[str]) -> dict[str, PluginCode]:
    """Return the code of those of `methods` that came from plug-in files."""
    return {method: _sources[method] for method in methods if method in _sources}


def changed(stored_hashes: Mapping[str, str]) -> list[str]:
    """Return the names of the loaded plug-in methods whose code no longer has the hash that a run stored."""
    return [name for name, source in sources(stored_hashes).items() if source.digest != stored_hashes[name]]


def _defining_file(spec: Spec) -> list[Path]:
    """Return the file that defines `spec.build`, or an empty list if that is unknown or part of gluetune."""
    file = None
    with suppress(TypeError, OSError, ValueError, ImportError):  # A file run by --plugin is no module.
        if isinstance(spec.build, str):
            module = find_spec(spec.build.partition(":")[0])
            file = module.origin if module else None
        elif spec.build is not None:
            file = inspect.getsourcefile(spec.build)
    found = [Path(file).resolve()] if file else []
    return [path for path in found if path.is_file() and not path.is_relative_to(_PACKAGE)]


def _imported_files(file: Path) -> list[Path]:
    """Return the files of the modules that `file` imports at its top, apart from installed libraries."""
    names = set()
    for node in ast.parse(file.read_bytes()).body:
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            names |= {node.module, *(f"{node.module}.{alias.name}" for alias in node.names)}
    origins = (getattr(sys.modules.get(name), "__file__", None) for name in sorted(names))
    libraries = [_PACKAGE, Path(sysconfig.get_path("stdlib")).resolve()]
    return [
        path
        for path in (Path(origin).resolve() for origin in origins if origin)
        if path.is_file()
        and _INSTALL_FOLDERS.isdisjoint(path.parts)
        and not any(map(path.is_relative_to, libraries))
    ]
