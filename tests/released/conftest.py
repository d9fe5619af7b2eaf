import os
import shutil

import pytest

from tests.released.observing import FIXTURES, PLACEHOLDER


def _unpack(folder):
    """Copy the fixtures to `folder`, as if the release had written them there."""
    shutil.copytree(FIXTURES, folder, copy_function=shutil.copyfile)
    for file in folder.rglob("*"):
        if file.is_file() and PLACEHOLDER.encode() in (content := file.read_bytes()):
            file.write_bytes(content.replace(PLACEHOLDER.encode(), os.fsencode(folder.as_posix())))
        if file.suffix == ".key":
            file.chmod(0o600)  # Git does not keep the mode that they were made with.
    return folder


@pytest.fixture(scope="session")
def stored(tmp_path_factory):
    """A copy of the fixtures that is shared by the tests which change nothing in it."""
    return _unpack(tmp_path_factory.mktemp("released").resolve() / "stored")


@pytest.fixture
def changeable(tmp_path, home, monkeypatch):
    """A copy of the fixtures for one test. Its ledgers stand for this machine's."""
    folder = _unpack(tmp_path.resolve() / "stored")
    monkeypatch.setenv("GLUETUNE_HOME", str(folder / "home"))
    return folder
