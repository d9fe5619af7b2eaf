"""`federate init`."""

import re
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

from pydantic import BaseModel

from gluetune.errors import UsageError
from gluetune.recipes.arguments import PathLike, validated
from gluetune.sites import folders, keys
from gluetune.sites.folders import Address, Invitation, Roster


class Founded(BaseModel):
    folder: Path
    address: str
    #: By name, the folder to hand to each site.
    sites: dict[str, Path]


def init(
    folder: PathLike, *, sites: str | Sequence[str], host: str = keys.LOOPBACK, port: int = 9443
) -> Founded:
    """Make a federation's folder, with its certificate and a folder for each of `sites`.

    `host` and `port` are where the sites will reach this machine.
    """
    names, address = _names(sites), validated(Address, {"host": host, "port": port})
    target = Path(folder).expanduser()
    if target.exists() and not (target.is_dir() and not any(target.iterdir())):
        raise UsageError(
            "folder_exists",
            f"{target} already exists, and new keys would lock its sites out. Give a new folder.",
        )
    whole = target.resolve()
    whole.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=f".{whole.name}.", dir=whole.parent) as beside:
        _write(draft := Path(beside, "draft"), names, address)
        whole.mkdir(mode=0o700, exist_ok=True)
        for entry in draft.iterdir():
            entry.rename(whole / entry.name)
    return Founded(
        folder=target, address=address.address, sites={name: target / folders.SITES / name for name in names}
    )


def _names(sites: str | Sequence[str]) -> list[str]:
    names = [name for own in (sites.split(",") if isinstance(sites, str) else sites) if (name := own.strip())]
    if not 1 <= len(names) <= folders.MOST_SITES:
        raise UsageError("bad_sites", f"--sites needs 1 to {folders.MOST_SITES:,} names, as in A,B,C.")
    seen = set()
    for name in names:
        if not re.fullmatch(folders.NAME, name):
            raise UsageError(
                "bad_sites",
                f"--sites has {name[:60]!r}. A name becomes a folder's, so keep to 40 of the letters A to Z, "
                "digits, - and _, starting with a letter or a digit.",
            )
        if name.casefold() in seen:
            raise UsageError("bad_sites", f"--sites has {name!r} twice. Name each site once.")
        seen.add(name.casefold())
    return names


def _write(folder: Path, names: Sequence[str], address: Address) -> None:
    certified, known = keys.certify(address.host), {}
    for number, name in enumerate(names):
        own = folder / folders.SITES / name
        own.mkdir(mode=0o700, parents=True)
        _write_secret(own / folders.SITE_KEY, keys.new_site_key())
        (own / folders.AUTHORITY).write_bytes(certified.authority)
        Invitation(**dict(address), name=name, number=number).write(own)
        known[name] = keys.public_key(own / folders.SITE_KEY)
    (folder / folders.AUTHORITY).write_bytes(certified.authority)
    (folder / folders.CERTIFICATE).write_bytes(certified.certificate)
    _write_secret(folder / folders.SERVER_KEY, certified.key)
    Roster(**dict(address), sites=known).write(folder)


def _write_secret(path: Path, content: bytes) -> None:
    path.touch(mode=0o600)
    path.write_bytes(content)
