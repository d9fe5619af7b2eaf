"""`train` in one of the processes that `torchrun` started."""

import json
import os
from collections.abc import Callable, Sequence
from pathlib import Path

from gluetune.api.run import Run
from gluetune.core import devices, distributed
from gluetune.errors import UsageError
from gluetune.messages import log
from gluetune.methods import compose
from gluetune.pipeline.splits import TaskSplits, joined
from gluetune.recipes.arguments import TrainArguments
from gluetune.runs.folder import RunFolder
from gluetune.runs.record import Record
from gluetune.training.data_parallel import follow, own_device


def train_together(args: TrainArguments, tasks: Sequence[TaskSplits], lead: Callable[[], Run]) -> Run:
    """The first process calls `lead`, and alone writes the folder. Every process returns the same run."""
    alone = {
        "The automatic choice": args.automatic,
        "--epsilon": args.epsilon,
        "--simulate-clients": args.simulate_clients,
    } | {spec.name: spec.rows for spec in compose.completed(compose.requested(args, tasks=len(tasks)))}
    for what in filter(alone.get, alone):
        raise UsageError("bad_combination", f"{what} runs in one process. Start it without torchrun.")
    args.device = own_device(args.device)
    with distributed.process_group():
        if os.environ["RANK"] == "0":
            log.info("%s processes share each step's rows.", os.environ["WORLD_SIZE"])
            run = lead()
            distributed.broadcast()
            record = RunFolder(run.path).read().model_dump(mode="json")
            distributed.broadcast(json.dumps([run.run, run.resumed_from_step, record]).encode())
            return run
        follow(joined(tasks).examples, args, devices.find_device(args.device))
        path, resumed, record = json.loads(distributed.broadcast())
        return Run.opened(
            RunFolder(Path(path)), Record.model_validate(record), args, resumed_from_step=resumed
        )
