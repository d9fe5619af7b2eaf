"""The coordinator's calls to its sites."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from gluetune.analysis.grouping import grouped
from gluetune.errors import RunError, UsageError
from gluetune.messages import log
from gluetune.sites import letters, post
from gluetune.sites.folders import Serving
from gluetune.sites.letters import Order, Reply

_ROLL_SECONDS, _PAUSE_SECONDS = 120, 1


@dataclass
class Switchboard:
    folder: Path
    #: In the order of their numbers.
    names: Sequence[str]
    #: How long to wait at the start for every site to connect, and how long for one reply, in seconds.
    wait: float
    timeout: float

    def ask(self, names: Sequence[str], letter: bytes, seconds: float) -> Iterator[tuple[Reply, bytes] | str]:
        """For each site in turn, its reply with the whole letter, or why there is none."""
        for answer in self.send(names, letter, seconds):
            try:
                heard = answer if isinstance(answer, str) else (letters.read_head(Reply, answer), answer)
            except ValueError:
                heard = "its reply cannot be read, so install the same version of gluetune at both ends"
            yield heard

    def send(self, names: Sequence[str], letter: bytes, seconds: float) -> Iterator[bytes | str]:
        relay = self._relay()
        return post.ask(relay, names, letter, seconds) if relay else iter([post.CUT_OFF] * len(names))

    @cached_property
    def roll(self) -> dict[str, Reply | str]:
        """What each site holds, or why that is not known."""
        deadline, told = time.monotonic() + self.wait, False
        roll: dict[str, Reply | str] = dict.fromkeys(self.names, post.ABSENT)
        absent = list(self.names)
        while True:
            answers = self.ask(absent, letters.write(Order()), min(self.timeout, _ROLL_SECONDS))
            for name, answer in zip(absent, answers, strict=True):
                roll[name] = answer if isinstance(answer, str) else answer[0]
            absent = [name for name, own in roll.items() if own in (post.ABSENT, post.CUT_OFF)]
            if not absent or time.monotonic() > deadline:
                break
            if not told:
                awaited = "`gluetune federate serve`" if post.CUT_OFF in roll.values() else ", ".join(absent)
                log.info("Waiting up to %s s for %s.", f"{deadline - time.monotonic():.0f}", awaited)
                told = True
            time.sleep(_PAUSE_SECONDS)
        if post.CUT_OFF in roll.values():
            raise UsageError("not_serving", f"Nothing serves {self.folder}. {Serving.REMEDY}")
        return roll

    def _relay(self) -> Path | None:
        """Looked up for each call, because `serve` may have been started again."""
        try:
            return Serving.read(self.folder).relay
        except UsageError:
            return None


def listed(reasons: dict[str, str]) -> str:
    """`A, B: it is not connected; C: ...`"""
    by_reason = grouped(reasons, reasons.__getitem__)
    return "; ".join(f"{', '.join(names)}: {reason}" for reason, names in by_reason.items())


def present(switchboard: Switchboard) -> dict[str, Reply]:
    """The sites that answered the roll call. There is at least one."""
    if replies := {name: own for name, own in switchboard.roll.items() if isinstance(own, Reply)}:
        return replies
    reasons = listed({name: str(own) for name, own in switchboard.roll.items()})
    raise RunError("too_few_clients", f"No site is there. {reasons}. Start `gluetune federate join` at each.")
