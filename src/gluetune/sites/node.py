"""A site's connection: a SuperNode that is started again whenever it loses the coordinator."""

import json
import ssl
import time
from http import HTTPStatus
from pathlib import Path

import httpx

from gluetune.data.tables.cells import as_number
from gluetune.errors import UsageError
from gluetune.messages import log
from gluetune.sites import flower, folders, keys, shim
from gluetune.sites.folders import Invitation
from gluetune.sites.gate import KEY_HEADER, KNOCK, TIME_HEADER, key_header

_KNOCK_SECONDS, _RETRY_SECONDS, _LEAVE_SECONDS = 10, 3, 8
#: Flower refuses every call of a site whose clock is further ahead or behind, in seconds.
_MOST_AHEAD, _MOST_BEHIND = 5, 305
_ASK_AGAIN = "Ask the coordinator for the folder again."


class Node:
    def __init__(self, folder: Path) -> None:
        self.folder, self.invitation = folder.resolve(), Invitation.read(folder)
        # Flower finds an app by a path that the coordinator has a say in, so none may lie in its reach.
        for project in self.folder.rglob("pyproject.toml"):
            raise UsageError(
                "bad_folder", f"{project} does not belong in a site's folder, which holds no code. Remove it."
            )
        self._key = key_header(keys.public_key(folder / folders.SITE_KEY))
        try:
            self._trust = ssl.create_default_context(cafile=folder / folders.AUTHORITY)
        except OSError:
            raise UsageError("bad_folder", f"{folder / folders.AUTHORITY} is damaged. {_ASK_AGAIN}") from None
        self._program: flower.Program | None = None
        self._next_try = 0.0
        self._said = ""

    def knock(self) -> bool:
        """Whether the coordinator is there. Raises if it is another one, or would not let this site in."""
        address, local = self.invitation.address, self.invitation.is_local
        asked = time.time()
        try:
            with httpx.Client(verify=self._trust, timeout=_KNOCK_SECONDS, trust_env=not local) as http:
                reply = http.post(f"https://{address}{KNOCK}", headers={KEY_HEADER: self._key})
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
        theirs = as_number(reply.headers.get(TIME_HEADER, ""))
        # It was read between the asking and now, so a slow reply never passes for a wrong clock.
        if theirs is not None and not asked - _MOST_AHEAD < theirs < time.time() + _MOST_BEHIND:
            raise UsageError(
                "wrong_clock",
                f"This machine's clock is {abs(asked - theirs):,.0f} s "
                f"{'ahead of' if asked > theirs else 'behind'} the coordinator's, so Flower would refuse its "
                "calls. Correct the one that is wrong.",
            )
        return reply.status_code == HTTPStatus.NO_CONTENT

    def keep_connected(self, workspace: Path) -> None:
        if self._program is not None and not self._program.alive:
            log.warning(
                "The connection ended, and will be tried again. After a crash, the coordinator takes up to a "
                "minute to let a site back in. Flower said: %s",
                self._program.last_words(),
            )
            self.close()
            self._next_try = time.monotonic() + _RETRY_SECONDS
        if self._program is not None or time.monotonic() < self._next_try:
            return
        if self.knock():
            self._program = flower.Program("flower-supernode", self.flags(workspace), workspace)
            self._say(f"Joining {self.invitation.address} as {self.invitation.name}. Ctrl-C leaves.")
        else:
            self._say(f"Waiting for the coordinator at {self.invitation.address}.")
            self._next_try = time.monotonic() + _RETRY_SECONDS

    def flags(self, workspace: Path) -> dict[str, object]:
        """What to trust comes from the installed package, and never from the coordinator's folder."""
        (trusted := workspace / "trusted.yaml").write_text(json.dumps({shim.SIGNER: shim.SEAL.public_key}))
        return {
            "superlink": self.invitation.address,
            "root-certificates": self.folder / folders.AUTHORITY,
            "auth-supernode-private-key": self.folder / folders.SITE_KEY,
            "trusted-entities": trusted,
            "host": keys.LOOPBACK,
            "port": flower.free_port(),
        }

    def close(self) -> None:
        if self._program is not None:
            self._program.close(_LEAVE_SECONDS)
        self._program = None

    def _say(self, news: str) -> None:
        if news != self._said:
            log.info("%s", news)
        self._said = news
