"""The files in the coordinator's folder, and in the folder that it sends to each site."""

import ipaddress
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Annotated, ClassVar, Self

from filelock import FileLock, Timeout
from pydantic import AfterValidator, BaseModel, Field

from gluetune.errors import UsageError
from gluetune.files import replacing

FORMAT = 1
CA_CERTIFICATE, SERVER_CERTIFICATE, SERVER_KEY, SITE_KEY = "ca.crt", "server.crt", "server.key", "site.key"
SITES = "sites"
MAX_SITES = 1000
NAME_PATTERN = r"[A-Za-z0-9][A-Za-z0-9_-]{0,39}"
_HOST_PATTERN = r"([A-Za-z0-9-]{1,63}\.)*[A-Za-z0-9-]{1,63}"


def as_ip(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    """Return `host` as an IP address, or None if it is a name."""
    with suppress(ValueError):
        return ipaddress.ip_address(host)
    return None


def _check_host(host: str) -> str:
    ip = as_ip(host)
    if ip.is_unspecified if ip else not re.fullmatch(_HOST_PATTERN, host):
        raise ValueError("give the name or IP address at which sites reach this machine, with no port")
    return host


class Address(BaseModel):
    """The host and the port at which sites reach the coordinator."""

    host: Annotated[str, Field(max_length=253), AfterValidator(_check_host)]
    port: Annotated[int, Field(ge=1, le=65535)]

    @property
    def address(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def is_local(self) -> bool:
        return ip.is_loopback if (ip := as_ip(self.host)) else self.host == "localhost"


class _JsonFile(BaseModel):
    """A versioned JSON file called `FILE`. An error about it or `REQUIRED_FILES` ends with `REMEDY`."""

    FILE: ClassVar[str]
    REMEDY: ClassVar[str]
    REQUIRED_FILES: ClassVar[tuple[str, ...]] = ()

    format: int = FORMAT

    @classmethod
    def read(cls, folder: Path) -> Self:
        """Read the file from `folder`, and refuse a folder that is incomplete, damaged or too new."""
        for name in (cls.FILE, *cls.REQUIRED_FILES):
            if not (folder / name).is_file():
                raise UsageError("bad_folder", f"{folder} has no {name}. {cls.REMEDY}")
        path = folder / cls.FILE
        try:
            content = json.loads(path.read_bytes())
            if (found := _JsonFile.model_validate(content).format) > FORMAT:
                raise UsageError(
                    "newer_format",
                    f"{path} has format {found}, and this gluetune reads up to {FORMAT}. Upgrade gluetune.",
                )
            return cls.model_validate(content)
        except (OSError, ValueError):
            raise UsageError("bad_folder", f"{path} is damaged or cannot be read. {cls.REMEDY}") from None

    def write(self, folder: Path) -> None:
        """Write the file into `folder` atomically."""
        with replacing(folder / self.FILE) as draft:
            draft.write_text(self.model_dump_json(indent=2) + "\n")


class FederationConfig(Address, _JsonFile):
    """The coordinator's address and the sites that may connect to it."""

    FILE = "federation.json"
    REMEDY = "Give the folder that `gluetune federate init` made."
    REQUIRED_FILES = (CA_CERTIFICATE, SERVER_CERTIFICATE, SERVER_KEY)

    #: Each site's public key, in the order of `--sites`.
    sites: dict[str, str] = Field(min_length=1, max_length=MAX_SITES)


class SiteConfig(Address, _JsonFile):
    """A site's name and client number, and the address of its coordinator.

    The coordinator writes this file, so it must never say what the site trusts or allows.
    """

    FILE = "site.json"
    REMEDY = f"Give the site's own folder, such as FOLDER/{SITES}/A, as the coordinator sent it."
    REQUIRED_FILES = (CA_CERTIFICATE, SITE_KEY)

    name: str = Field(pattern=f"^{NAME_PATTERN}$")
    number: int = Field(ge=0, lt=MAX_SITES)


class ServerInfo(_JsonFile):
    """How to reach a running `federate serve` from the same machine. The file exists only while that runs."""

    FILE = "serving.json"
    REMEDY = "Start `gluetune federate serve` on it."

    #: The Unix socket of the relay app.
    relay: Path
    #: The SuperLink's port on loopback.
    port: int


@contextmanager
def exclusive_use(folder: Path, command: str) -> Iterator[None]:
    """Lock `folder` during the block, and refuse if the same `federate` command is already using it."""
    try:
        lock = FileLock(folder / f".{command}.lock", blocking=False).acquire()
    except Timeout:
        raise UsageError(
            "busy", f"Another `gluetune federate {command}` is using {folder}. Stop it, or wait for it."
        ) from None
    with lock:
        yield
