"""The coordinator's side of the conversation: it sends requests to the sites and collects their replies."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from gluetune.analysis.grouping import grouped
from gluetune.errors import RunError, UsageError
from gluetune.messages import log
from gluetune.sites.flower import ipc
from gluetune.sites.folders import ServerInfo
from gluetune.sites.messages import Reply, Request, decode_header, encode

_ROLL_CALL_SECONDS, _RETRY_SECONDS = 120, 1


@dataclass
class Coordinator:
    """Sends messages to the sites of the federation in `folder`, through the running `federate serve`."""

    folder: Path
    #: The sites' names, in the order of their client numbers.
    names: Sequence[str]
    #: How many seconds to wait at the start for every site to connect.
    connect_timeout: float
    reply_timeout: float

    def ask(
        self, names: Sequence[str], message: bytes, timeout: float
    ) -> Iterator[tuple[Reply, bytes] | str]:
        """Send `message` to the named sites, and decode the header of each one's reply.

        Yields:
            For each site in turn, the header with the whole reply, or a string that says why there is none.
        """
        for answer in self.send(names, message, timeout):
            try:
                decoded = answer if isinstance(answer, str) else (decode_header(Reply, answer), answer)
            except ValueError:
                decoded = "its reply cannot be read, so install the same version of gluetune at both ends"
            yield decoded

    def send(self, names: Sequence[str], message: bytes, timeout: float) -> Iterator[bytes | str]:
        """Send `message` to the named sites, and yield each one's raw reply or the reason for its absence."""
        try:  # The socket is looked up each time, because `serve` may have been started again.
            relay = ServerInfo.read(self.folder).relay
        except UsageError:
            return iter([ipc.NOT_SERVING] * len(names))
        return ipc.broadcast(relay, names, message, timeout)

    @cached_property
    def roll_call(self) -> dict[str, Reply | str]:
        """Each site's description of its rows, or the reason why it gave none.

        The first use asks the sites, and waits up to `connect_timeout` for all of them to connect.
        """
        deadline, announced = time.monotonic() + self.connect_timeout, False
        replies: dict[str, Reply | str] = dict.fromkeys(self.names, ipc.ABSENT)
        absent = list(self.names)
        while True:
            answers = self.ask(absent, encode(Request()), min(self.reply_timeout, _ROLL_CALL_SECONDS))
            for name, answer in zip(absent, answers, strict=True):
                replies[name] = answer if isinstance(answer, str) else answer[0]
            absent = [name for name, reply in replies.items() if reply in (ipc.ABSENT, ipc.NOT_SERVING)]
            is_serving = ipc.NOT_SERVING not in replies.values()
            if not absent or time.monotonic() > deadline:
                break
            if not announced:
                awaited = ", ".join(absent) if is_serving else "`gluetune federate serve`"
                log.info("Waiting up to %s s for %s.", f"{deadline - time.monotonic():.0f}", awaited)
                announced = True
            time.sleep(_RETRY_SECONDS)
        if not is_serving:
            raise UsageError("not_serving", f"Nothing serves {self.folder}. {ServerInfo.REMEDY}")
        return replies

    def absent_sites(self) -> dict[str, str]:
        """Return the reason for each site that did not answer the roll call."""
        return {name: reason for name, reason in self.roll_call.items() if isinstance(reason, str)}

    def present_sites(self) -> dict[str, Reply]:
        """Return the reply of each site that answered the roll call. Raises `RunError` if none did."""
        if replies := {name: reply for name, reply in self.roll_call.items() if isinstance(reply, Reply)}:
            return replies
        reasons = format_reasons(self.absent_sites())
        raise RunError(
            "too_few_clients", f"No site answered. {reasons}. Run `gluetune federate join` at each."
        )


def format_reasons(reasons: dict[str, str]) -> str:
    """Return sites' reasons as text, grouping those that share one: `A, B: it is not connected; C: ...`."""
    by_reason = grouped(reasons, reasons.__getitem__)
    return "; ".join(f"{', '.join(names)}: {reason}" for reason, names in by_reason.items())
