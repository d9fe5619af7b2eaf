"""Keep a site connected to its coordinator through Flower's client program, the SuperNode."""

import json
import ssl
import time
from http import HTTPStatus
from pathlib import Path

import httpx

from gluetune.data.tables.cells import as_number
from gluetune.errors import UsageError
from gluetune.messages import log
from gluetune.sites import keys
from gluetune.sites.flower import bundle
from gluetune.sites.flower.programs import Program, free_port
from gluetune.sites.flower.proxy import KEY_HEADER, PING_PATH, TIME_HEADER, key_header
from gluetune.sites.folders import CA_CERTIFICATE, SITE_KEY, SiteConfig

_PING_SECONDS, _RETRY_SECONDS, _LEAVE_SECONDS = 10, 3, 8
#: Flower refuses every call of a site whose clock is further ahead or behind than this.
_MAX_SECONDS_AHEAD, _MAX_SECONDS_BEHIND = 5, 305
_ASK_AGAIN = "Ask the coordinator for the folder again."


class SuperNode:
    """The SuperNode process for the site whose keys are in `folder`, which is restarted whenever it exits."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.config = folder.resolve(), SiteConfig.read(folder)
        # Flower finds an app by a path that the coordinator has a say in, so none may lie in its reach.
        if project := next(self.folder.rglob("pyproject.toml"), None):
            raise UsageError(
                "bad_folder", f"{project} does not belong in a site's folder, which holds no code. Remove it."
            )
        self._key = key_header(keys.public_key(folder / SITE_KEY))
        try:
            self._tls = ssl.create_default_context(cafile=folder / CA_CERTIFICATE)
        except OSError:
            raise UsageError("bad_folder", f"{folder / CA_CERTIFICATE} is damaged. {_ASK_AGAIN}") from None
        self._program: Program | None = None
        self._next_try = 0.0
        self._last_status = ""

    def ping(self) -> bool:
        """Return whether the coordinator can be reached.

        Raises:
            UsageError: The server has the wrong certificate, does not know this site, or has another time.
        """
        address, is_local = self.config.address, self.config.is_local
        sent_at = time.time()
        try:
            with httpx.Client(verify=self._tls, timeout=_PING_SECONDS, trust_env=not is_local) as http:
                reply = http.post(f"https://{address}{PING_PATH}", headers={KEY_HEADER: self._key})
        except httpx.HTTPError as error:
            if "CERTIFICATE_VERIFY_FAILED" not in str(error):
                return False
            raise UsageError(
                "other_coordinator",
                f"The server at {address} lacks the certificate that {self.folder} expects. {_ASK_AGAIN}",
            ) from None
        if reply.status_code == HTTPStatus.UNAUTHORIZED:
            raise UsageError(
                "unknown_site",
                f"The coordinator at {address} does not know the key in {self.folder}. {_ASK_AGAIN}",
            )
        server_time = as_number(reply.headers.get(TIME_HEADER, ""))
        # The server read its clock between `sent_at` and now, so a slow reply never passes for a wrong clock.
        earliest, latest = sent_at - _MAX_SECONDS_AHEAD, time.time() + _MAX_SECONDS_BEHIND
        if server_time is not None and not earliest < server_time < latest:
            gap = f"{abs(sent_at - server_time):,.0f} s {'ahead of' if sent_at > server_time else 'behind'}"
            raise UsageError(
                "wrong_clock",
                f"This machine's clock is {gap} the coordinator's, so Flower would refuse its calls. "
                "Correct the one that is wrong.",
            )
        return reply.status_code == HTTPStatus.NO_CONTENT

    def ensure_running(self, workspace: Path) -> None:
        """Start the SuperNode if it is not running and the coordinator can be reached. Call it often."""
        if self._program is not None and not self._program.alive:
            log.warning(
                "The connection ended, and will be tried again. After a crash, the coordinator takes up to a "
                "minute to let a site back in. Flower said: %s",
                self._program.last_error(),
            )
            self.close()
            self._next_try = time.monotonic() + _RETRY_SECONDS
        if self._program is not None or time.monotonic() < self._next_try:
            return
        if self.ping():
            self._program = Program("flower-supernode", self.flags(workspace), workspace)
            status = f"Joining {self.config.address} as {self.config.name}. Ctrl-C leaves."
        else:
            self._next_try = time.monotonic() + _RETRY_SECONDS
            status = f"Waiting for the coordinator at {self.config.address}."
        if status != self._last_status:
            log.info("%s", status)
        self._last_status = status

    def flags(self, workspace: Path) -> dict[str, object]:
        """Return the SuperNode's command-line flags, and write its list of trusted signers into `workspace`.

        The signer's key comes from the installed package, never from the folder that the coordinator sent.
        """
        trusted = workspace / "trusted.yaml"
        trusted.write_text(json.dumps({bundle.SIGNER: bundle.SIGNATURE.public_key}))
        return {
            "superlink": self.config.address,
            "root-certificates": self.folder / CA_CERTIFICATE,
            "auth-supernode-private-key": self.folder / SITE_KEY,
            "trusted-entities": trusted,
            "host": keys.LOOPBACK,
            "port": free_port(),
        }

    def close(self) -> None:
        """Stop the SuperNode, after giving it time to tell the coordinator that the site is leaving."""
        if self._program is not None:
            self._program.close(_LEAVE_SECONDS)
        self._program = None
