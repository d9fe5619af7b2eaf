"""Run gluetune, or its tests, from a fresh clone. Everything is installed into .venv on first use.

python try.py train example/tickets    any gluetune command
python try.py test                     the tests; further arguments go to pytest
"""

import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
ENVIRONMENT = ROOT / ".venv"
PYTHON = ENVIRONMENT / ("Scripts/python.exe" if os.name == "nt" else "bin/python")


def install(target: str) -> None:
    if not PYTHON.exists():
        venv.create(ENVIRONMENT, with_pip=True)
    stamp = ENVIRONMENT / f"installed{target}"
    wanted = b"".join((ROOT / name).read_bytes() for name in ("pyproject.toml", "constraints.txt"))
    if not stamp.exists() or stamp.read_bytes() != wanted:
        print(f"Installing into {ENVIRONMENT} ...", file=sys.stderr)
        pip = [PYTHON, "-m", "pip", "install", "--quiet", "-c", "constraints.txt", "--editable", target]
        if status := subprocess.call(pip, cwd=ROOT, stdout=sys.stderr):
            sys.exit(status)
        stamp.write_bytes(wanted)


def main(arguments: list[str]) -> int:
    if arguments[:1] == ["test"]:
        install(".[dev]")
        return subprocess.call([PYTHON, "-m", "pytest", "--numprocesses=auto", *arguments[1:]], cwd=ROOT)
    install(".")
    return subprocess.call([PYTHON, "-m", "gluetune", *arguments])


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
