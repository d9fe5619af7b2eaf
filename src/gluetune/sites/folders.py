"""What the coordinator's folder holds, and the folder that it hands to each site."""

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
AUTHORITY, CERTIFICATE, SERVER_KEY, SITE_KEY = "ca.crt", "server.crt", "server.key", "site.key"
SITES = "sites"
MOST_SITES = 1000
NAME = r"[A-Za-z0-9][A-Za-z0-9_-]{0,39}"
_HOST = r"([A-Za-z0-9-]{1,63}\.)*[A-Za-z0-9-]{1,63}"


def as_ip(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    with suppress(ValueError):
        return ipaddress.ip_address(host)
    return None


def _reachable(host: str) -> str:
    ip = as_ip(host)
    if ip.is_unspecified if ip else not re.fullmatch(_HOST, host):
        raise ValueError("give the name or IP address at which sites reach this machine, with no port")
    return host


class Address(BaseModel):
    """Where sites reach the coordinator."""

    host: Annotated[str, Field(max_length=253), AfterValidator(_reachable)]
    port: Annotated[int, Field(ge=1, le=65535)]

    @property
    def address(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def is_local(self) -> bool:
        return ip.is_loopback if (ip := as_ip(self.host)) else self.host == "localhost"


class _Stored(BaseModel):
    FILE: ClassVar[str]
    REMEDY: ClassVar[str]
    #: The other files that must be there.
    BESIDE: ClassVar[tuple[str, ...]] = ()

    format: int = FORMAT

    @classmethod
    def read(cls, folder: Path) -> Self:
        for name in (cls.FILE, *cls.BESIDE):
            if not (folder / name).is_file():
                raise UsageError("bad_folder", f"{folder} has no {name}. {cls.REMEDY}")
        path = folder / cls.FILE
        try:
            content = json.loads(path.read_bytes())
            if (found := _Stored.model_validate(content).format) > FORMAT:
                raise UsageError(
                    "newer_format",
                    f"{path} has format {found}, and this gluetune reads up to {FORMAT}. Upgrade gluetune.",
                )
            return cls.model_validate(content)
        except (OSError, ValueError):
            raise UsageError("bad_folder", f"{path} is damaged or cannot be read. {cls.REMEDY}") from None

    def write(self, folder: Path) -> None:
        with replacing(folder / self.FILE) as draft:
            draft.write_text(self.model_dump_json(indent=2) + "\n")


class Roster(Address, _Stored):
    FILE = "federation.json"
    REMEDY = "Give the folder that `gluetune federate init` made."
    BESIDE = (AUTHORITY, CERTIFICATE, SERVER_KEY)

    #: Each site's public key, in the order of `--sites`.
    sites: dict[str, str] = Field(min_length=1, max_length=MOST_SITES)


class Invitation(Address, _Stored):
    """The coordinator wrote this, so it says where to connect and nothing about what to trust or allow."""

    FILE = "site.json"
    REMEDY = f"Give the site's own folder, such as FOLDER/{SITES}/A, as the coordinator sent it."
    BESIDE = (AUTHORITY, SITE_KEY)

    name: str = Field(pattern=f"^{NAME}$")
    number: int = Field(ge=0, lt=MOST_SITES)


class Serving(_Stored):
    """Is there while `serve` runs."""

    FILE = "serving.json"
    REMEDY = "Start `gluetune federate serve` on it."

    relay: Path
    #: The SuperLink's own, on loopback.
    port: int


@contextmanager
def alone(folder: Path, command: str) -> Iterator[None]:
    try:
        lock = FileLock(folder / f".{command}.lock", blocking=False).acquire()
    except Timeout:
        raise UsageError(
            "busy", f"Another `gluetune federate {command}` is using {folder}. Stop it, or wait for it."
        ) from None
    with lock:
        yield
