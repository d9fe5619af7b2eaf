"""Parse deadlines as people type them, and show times in the board's time zone."""

import re
from datetime import UTC, date, datetime, timedelta, timezone, tzinfo
from typing import NamedTuple
from zoneinfo import ZoneInfo, available_timezones

from gluetune.errors import UsageError

_ANYWHERE_ON_EARTH = timezone(timedelta(hours=-12), "AoE")
#: As in `UTC+2`, and in the `UTC+02:00` that pages show.
_FROM_UTC = re.compile(r" ?(?:UTC|GMT) ?([+-])(\d\d?)(?=(:\d\d)?$)", re.IGNORECASE)
_EXAMPLES = (
    "Write it like '2031-03-01 17:00 Europe/Berlin', '2031-03-01 23:59 AoE' or 2031-03-01T17:00+01:00."
)


class Deadline(NamedTuple):
    """A moment in UTC, with the zone that the board shows times in: a name, or an offset such as `+0100`."""

    moment: datetime
    zone: str


def now() -> datetime:
    """Return the current time in UTC. All of the board reads the clock here, so that tests can set it."""
    return datetime.now(UTC)


def parse_deadline(given: str | datetime) -> Deadline:
    """Parse a deadline, refusing one that has no time zone, is ambiguous or has passed."""

    def refusal(cause: str) -> UsageError:
        return UsageError("bad_deadline", f"The deadline {str(given)!r} {cause}. {_EXAMPLES}")

    try:
        local = given if isinstance(given, datetime) else _read(given.strip())
        moment = local.astimezone(UTC)
    except (ValueError, OverflowError):
        raise refusal("is not a date, a time of day and a known time zone") from None
    if local.tzinfo is None:
        raise refusal("has no time zone")
    if isinstance(given, str) and local.utcoffset() != local.replace(fold=1).utcoffset():
        raise refusal("is skipped or repeated when the clocks change, so it needs an offset")
    if moment <= now():
        raise refusal("has passed")
    find_entrant = isinstance(local.tzinfo, ZoneInfo) or local.tzname() in ("UTC", "AoE")
    return Deadline(moment, str(local.tzinfo) if find_entrant else f"{local:%z}")


def in_zone(moment: datetime, zone: str) -> datetime:
    """Return `moment` as local time in `zone`."""
    return moment.astimezone(_zone(zone))


def format_time(moment: datetime, zone: str) -> str:
    """Return `moment` as text in `zone`, such as `1 Mar 2031, 17:00 Europe/Berlin`."""
    local = in_zone(moment, zone)
    return f"{local.day} {local:%b %Y, %H:%M} {local.tzname() if zone[0] in '+-' else zone}"


def time_left(moment: datetime) -> str:
    """Return the time until `moment` in its two largest units, such as `2 days 3 hours`."""
    minutes = int((moment - now()).total_seconds() // 60)
    counts = {"day": minutes // 1440, "hour": minutes // 60 % 24, "minute": minutes % 60}
    words = [f"{count} {unit}{'s' * (count != 1)}" for unit, count in counts.items() if count]
    return " ".join(words[:2]) if minutes > 0 else "under a minute"


def format_wait(moment: datetime, zone: str) -> str:
    """Return when a wait ends, such as `after 1 Mar 2031, 17:01 UTC, in 40 minutes`.

    The time is rounded up to the minute, so that nobody who follows it comes too early.
    """
    rounded = (moment + timedelta(minutes=1, microseconds=-1)).replace(second=0, microsecond=0)
    return f"after {format_time(rounded, zone)}, in {time_left(rounded)}"


def _read(text: str) -> datetime:
    """Parse an ISO date and time that may end in a zone's name or an offset."""
    time, _, name = text.rpartition(" ")
    zones = {known.casefold(): known for known in (*available_timezones(), "AoE", "UTC")}
    if name.casefold() not in zones:
        return _with_time_of_day(_FROM_UTC.sub(lambda offset: f"{offset[1]}{offset[2]:0>2}", text))
    local = _with_time_of_day(time.strip())
    if local.tzinfo is not None:
        raise ValueError(text)
    return local.replace(tzinfo=_zone(zones[name.casefold()]))


def _with_time_of_day(text: str) -> datetime:
    """Parse an ISO date and time. A bare date is refused, as it would mean the day's first minute."""
    if len(text) <= len(date.min.isoformat()):
        raise ValueError(text)
    return datetime.fromisoformat(text)


def _zone(name: str) -> tzinfo:
    if name[0] in "+-":
        return datetime.strptime(name, "%z").tzinfo or UTC
    return {"AoE": _ANYWHERE_ON_EARTH, "UTC": UTC}.get(name) or ZoneInfo(name)
