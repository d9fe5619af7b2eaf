"""`federate join`: connect a site to its coordinator, and train whenever the coordinator asks."""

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
from gluetune.sites.flower import ipc
from gluetune.sites.flower.programs import temporary_workspace, until_stopped
from gluetune.sites.flower.supernode import SuperNode
from gluetune.sites.local_data import LocalData, SitePolicy

_POLL_SECONDS = 0.5


class JoinResult(BaseModel):
    """What a site did between joining and leaving."""

    site: str
    rows: int
    rounds: int = 0
    #: The ε, at `delta`, of all private work on these rows from this machine, including earlier runs.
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
) -> JoinResult:
    """Train on this site's rows whenever the coordinator asks, until interrupted. The rows stay here.

    Args:
        folder: The site's folder, which the coordinator made with `init`.
        task: The site's rows, in any form that `train` accepts.
        max_epsilon: Do only private work, and none that would take the ledger's total ε past this.
        delta: The δ at which `max_epsilon` holds.
        model: The only hub ids and folders that the site will load. By default, it loads any hub model.
        device: The device to train on.
        micro_batch_size: The most rows in one forward pass, whatever the coordinator's setting.
        recompute: Use gradient checkpointing, whatever the coordinator's setting.
        limit: Offer only a sample of this many rows.
        data_seed: The seed that draws that sample.
        data_dir: The folder that holds the benchmarks' files.
        **table: How to read a table, as for `train`.

    Returns:
        The number of rounds that the site trained, and the privacy that its rows have spent.
    """
    model = [model] if isinstance(model, str | os.PathLike) else list(model)
    given = {name: value for name, value in locals().items() if name in SitePolicy.model_fields}
    policy, table = parse(SitePolicy, given | dict(table))
    node = SuperNode(Path(folder).expanduser())
    data = LocalData.read(task, policy, table)
    node.ping()  # A wrong key or clock is reported before torch's slow import.

    from gluetune.sites.client import SiteClient

    client = SiteClient(node.config.number, data, policy)
    bound = f"at most ε = {policy.max_epsilon:g} at δ = {data.delta:g}" if policy.max_epsilon else "no limit"
    log.info("Offering %s rows, with %s.", f"{len(data.examples):,}", bound)
    with (
        until_stopped(),
        temporary_workspace() as workspace,
        ipc.listening(workspace / ipc.SOCKET_NAME) as listener,
        closing(node),
    ):
        while not client.must_stop:
            node.ensure_running(workspace)
            if connection := ipc.accept(listener, _POLL_SECONDS):
                with connection, suppress(OSError, EOFError):
                    connection.send_bytes(client.answer(connection.recv_bytes()))
        raise RunError(
            "step_failed",
            "A private step failed, as said above. Since that can depend on the rows, the site has left. "
            "Join again once you know why; if memory ran out, with --micro-batch-size.",
        )
    return JoinResult(
        site=node.config.name,
        rows=len(data.examples),
        rounds=client.rounds_trained,
        total_epsilon=data.ledger.total(data.delta) if data.ledger.path.exists() else 0.0,
        delta=data.delta,
    )
