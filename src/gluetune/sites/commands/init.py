"""`federate init`: make a federation's folder, with the coordinator's certificate and each site's key."""

import re
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

from pydantic import BaseModel

from gluetune.errors import UsageError
from gluetune.recipes.arguments import PathLike, validated
from gluetune.sites import folders, keys
from gluetune.sites.folders import Address, FederationConfig, SiteConfig


class InitResult(BaseModel):
    """The new federation's folder, the address that its sites connect to, and the folder for each site."""

    folder: Path
    address: str
    sites: dict[str, Path]


def init(
    folder: PathLike, *, sites: str | Sequence[str], host: str = keys.LOOPBACK, port: int = 9443
) -> InitResult:
    """Make a federation's folder, with its TLS certificate and a folder to send to each site.

    Args:
        folder: A new or empty folder.
        sites: The sites' names, as a list or as `"A,B,C"`.
        host: The name or IP address at which the sites will reach this machine.
        port: The TCP port to which they will connect.

    Returns:
        The folders and the address.
    """
    names, address = _parse_names(sites), validated(Address, {"host": host, "port": port})
    path = Path(folder).expanduser()
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise UsageError(
            "folder_exists",
            f"{path} already exists, and new keys would lock its sites out. Give a new folder.",
        )
    target = path.resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=f".{target.name}.", dir=target.parent) as scratch:
        _write_folders(draft := Path(scratch, "draft"), names, address)
        target.mkdir(mode=0o700, exist_ok=True)
        for entry in draft.iterdir():
            entry.rename(target / entry.name)
    site_folders = {name: path / folders.SITES / name for name in names}
    return InitResult(folder=path, address=address.address, sites=site_folders)


def _parse_names(sites: str | Sequence[str]) -> list[str]:
    """Return the names that `--sites` lists, and refuse any that cannot be distinct folder names."""
    items = sites.split(",") if isinstance(sites, str) else sites
    names = [item.strip() for item in items if item.strip()]
    if not 1 <= len(names) <= folders.MAX_SITES:
        raise UsageError("bad_sites", f"--sites needs 1 to {folders.MAX_SITES:,} names, as in A,B,C.")
    seen = set()
    for name in names:
        if not re.fullmatch(folders.NAME_PATTERN, name):
            raise UsageError(
                "bad_sites",
                f"--sites has {name[:60]!r}, which cannot name a folder. Use up to 40 of the letters A to Z, "
                "digits, - and _, starting with a letter or a digit.",
            )
        if name.casefold() in seen:
            raise UsageError("bad_sites", f"--sites has {name!r} twice. Name each site once.")
        seen.add(name.casefold())
    return names


def _write_folders(folder: Path, names: Sequence[str], address: Address) -> None:
    """Generate the keys and certificates, and write the coordinator's files and each site's into `folder`."""
    tls, public_keys = keys.new_certificates(address.host), {}
    for number, name in enumerate(names):
        site_folder = folder / folders.SITES / name
        site_folder.mkdir(mode=0o700, parents=True)
        _write_secret(site_folder / folders.SITE_KEY, keys.new_site_key())
        (site_folder / folders.CA_CERTIFICATE).write_bytes(tls.authority)
        SiteConfig(**dict(address), name=name, number=number).write(site_folder)
        public_keys[name] = keys.public_key(site_folder / folders.SITE_KEY)
    (folder / folders.CA_CERTIFICATE).write_bytes(tls.authority)
    (folder / folders.SERVER_CERTIFICATE).write_bytes(tls.certificate)
    _write_secret(folder / folders.SERVER_KEY, tls.key)
    FederationConfig(**dict(address), sites=public_keys).write(folder)


def _write_secret(path: Path, content: bytes) -> None:
    path.touch(mode=0o600)
    path.write_bytes(content)
