"""`federate join`."""

import os
from collections.abc import Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Any, Unpack

from pydantic import BaseModel

from gluetune.data.tables.options import TableOptions
from gluetune.errors import RunError
from gluetune.messages import log
from gluetune.recipes.arguments import PathLike, parse
from gluetune.sites import flower, post
from gluetune.sites.holding import Holding, Terms
from gluetune.sites.node import Node

_WATCH_SECONDS = 0.5


class Attendance(BaseModel):
    site: str
    rows: int
    #: Those that it trained since it joined.
    rounds: int = 0
    #: Of all private work on these rows from this machine, at `delta`.
    total_epsilon: float = 0.0
    delta: float


def join(
    folder: PathLike,
    task: Any,
    *,
    max_epsilon: float | None = None,
    delta: float | None = None,
    model: PathLike | Sequence[PathLike] = (),
    device: str | None = None,
    micro_batch_size: int | None = None,
    recompute: bool | None = None,
    limit: int | None = None,
    data_seed: int | None = None,
    data_dir: PathLike | None = None,
    **table: Unpack[TableOptions],
) -> Attendance:
    """Train on `task` for the coordinator who handed out `folder`, until interrupted. The rows stay here.

    With `max_epsilon`, the site does only private work, and none that would take its ledger past that.
    `model` names the only hub ids and folders that it will load.
    """
    model = [model] if isinstance(model, str | os.PathLike) else list(model)
    given = {name: value for name, value in locals().items() if name in Terms.model_fields}
    terms, table = parse(Terms, given | dict(table))
    node = Node(Path(folder).expanduser())
    holding = Holding.read(task, terms, table)
    node.knock()

    from gluetune.sites.site import Site

    site = Site(node.invitation.number, holding, terms)
    bound = f"at most ε = {terms.max_epsilon:g} at δ = {holding.delta:g}" if terms.max_epsilon else "no limit"
    log.info("Offering %s rows, with %s.", f"{len(holding.examples):,}", bound)
    with (
        flower.until_stopped(),
        flower.private_folder() as workspace,
        post.listening(workspace / post.SOCKET) as listener,
        closing(node),
    ):
        while not site.must_stop:
            node.keep_connected(workspace)
            if line := post.accept(listener, _WATCH_SECONDS):
                with line, suppress(OSError, EOFError):
                    line.send_bytes(site.answer(line.recv_bytes()))
        raise RunError(
            "step_failed",
            "A private step failed, as said above. Since that can depend on the rows, the site has left. "
            "Join again once you know why; if memory ran out, with --micro-batch-size.",
        )
    return Attendance(
        site=node.invitation.name,
        rows=len(holding.examples),
        rounds=site.rounds,
        total_epsilon=holding.ledger.total(holding.delta) if holding.ledger.path.exists() else 0.0,
        delta=holding.delta,
    )
