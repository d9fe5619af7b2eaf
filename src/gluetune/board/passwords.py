"""Keep PostgreSQL's password out of a board's folder. libpq finds it in PGPASSWORD or ~/.pgpass."""

import os
import re
import sys
from pathlib import Path

from sqlalchemy import URL, exc, make_url

from gluetune.errors import UsageError
from gluetune.messages import Notice

#: libpq's parameters for the user's password, and for that of a client certificate's key.
_SECRET_PARAMETERS = ("password", "sslpassword")
#: An `@` in either place where a password can stand.
_UNESCAPED_AT = re.compile(r"://[^:/]*:[^@]*@.*@|password=[^&]*@")

NOT_STORED = Notice(
    "password_not_stored",
    "The board does not store the database's password. Put it in PGPASSWORD or ~/.pgpass for later commands.",
)


def check_delimited(address: str) -> None:
    """Refuse a password with an unescaped @, since the rest of it would be shown or stored as the host."""
    if _UNESCAPED_AT.search(address):
        raise UsageError(
            "bad_database",
            "The password in --database seems to contain an @. Write that as %40, or leave the password out "
            "and put it in PGPASSWORD or ~/.pgpass.",
        )


def without_password(address: str | None) -> str | None:
    """Return `address` with its passwords left out. One that has none, or is no URL, comes back unchanged."""
    try:
        url = make_url(address or "")
    except (exc.ArgumentError, ValueError):
        return address
    query = url.difference_update_query(_SECRET_PARAMETERS).query
    if not url.password and query == url.query:
        return address
    public = URL.create(url.drivername, url.username, None, url.host, url.port, url.database, query)
    return public.render_as_string()


def login_needs_no_shell(manifest: Path) -> bool:
    """Return whether a login without the stored password shows that the board's server could do the same.

    A variable may be set in this shell alone, and another user, such as root, has another ~/.pgpass.
    """
    if os.environ.keys() & {"PGPASSWORD", "PGPASSFILE", "PGSERVICE"}:
        return False
    return sys.platform == "win32" or manifest.stat().st_uid == os.geteuid()
