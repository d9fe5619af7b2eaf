"""`train` in one of the processes that `torchrun` started."""

import json
import os
from collections.abc import Callable, Sequence
from pathlib import Path

from gluetune.api.run import Run
from gluetune.api.running.rows import Division, joined
from gluetune.core import devices, team
from gluetune.errors import UsageError
from gluetune.messages import log
from gluetune.methods import plan
from gluetune.recipes.request import Request
from gluetune.runs.folder import RunFolder
from gluetune.runs.record import Record
from gluetune.training.together import follow, own_device


def train_together(request: Request, tasks: Sequence[Division], lead: Callable[[], Run]) -> Run:
    """The first process calls `lead`, and alone writes the folder. Every process returns the same run."""
    alone = {
        "The automatic choice": request.automatic,
        "--epsilon": request.epsilon,
        "--simulate-clients": request.simulate_clients,
    } | {spec.name: spec.rows for spec in plan.completed(plan.requested(request, tasks=len(tasks)))}
    for what in filter(alone.get, alone):
        raise UsageError("bad_combination", f"{what} runs in one process. Start it without torchrun.")
    request.device = own_device(request.device)
    with team.joined():
        if os.environ["RANK"] == "0":
            log.info("%s processes share each step's rows.", os.environ["WORLD_SIZE"])
            run = lead()
            team.announce()
            record = RunFolder(run.path).read().model_dump(mode="json")
            team.announce(json.dumps([run.run, run.resumed_from_step, record]).encode())
            return run
        follow(joined(tasks).examples, request, devices.find_device(request.device))
        path, resumed, record = json.loads(team.announce())
        return Run.opened(
            RunFolder(Path(path)), Record.model_validate(record), request, resumed_from_step=resumed
        )
