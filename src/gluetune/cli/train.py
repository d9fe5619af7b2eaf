from typing import Annotated, Any

import typer

import gluetune
from gluetune.cli import flags
from gluetune.cli.flags import Flag, Output, command
from gluetune.cli.summary import summary
from gluetune.errors import UsageError

FLAGS = {
    "model": Flag(str, "ID", "A hub id, a model folder, or a small model such as cnn."),
    "method": Flag(str, "NAME[+NAME]", "Such as lora or lora+smart. See `gluetune methods`."),
    "out": Flag(str, "RUN", "The run's folder. By default, a new one under runs/."),
    "seed": Flag(int, "N", "Draws initial weights, dropout and order. By default, 0."),
    **flags.DATA_SEED,
    "epochs": Flag(float, "N", "Passes over the rows. By default 3, and more for small data."),
    "steps": Flag(int, "N", "Updates, in place of --epochs."),
    "time_limit": Flag(str, "15m", "Shorten the run to end within this time."),
    "lr": Flag(float, "X", "The learning rate. By default, one that suits the method and the model."),
    **flags.RUNTIME,
    "micro_batch_size": Flag(int, "N", "Rows per pass. Gradients add up over a step's passes."),
    "recompute": Flag(bool, None, "Save memory by computing activations twice."),
    "checkpoint_every": Flag(int, "STEPS", "By default, every three minutes."),
    "train_split": Flag(str, "NAME", "The split to train on, such as the treebank's phrases."),
    "limit": Flag(int, "N", "Train on a sample of this many rows."),
    "shots": Flag(int, "K", "Train on this many rows per class."),
    "validation": Flag(str, "FILE|FRACTION", "The rows to score on, or the share to hold out for that."),
    "select_on": Flag(
        str, "none|holdout|half|validation", "The rows that choose the checkpoint. By default, none."
    ),
    **flags.METRIC,
    "init_from": Flag(str, "RUN", "Start from this run's weights."),
    "teacher": Flag(list[str], "MODEL", "A run, an ensemble or a hub classifier to distil. One per task."),
    "source": Flag(list[str], "RUN|TASK", "What a staged method learns from first. Repeatable."),
    "epsilon": Flag(float, "E", "Train with differential privacy for each row, within this budget."),
    "delta": Flag(float, "D", "The budget's δ. By default 1e-5, or less for large data."),
    "label_range": Flag(str, "LOW,HIGH", "The range of a number to predict. A private run must declare it."),
    "public_start": Flag(
        bool, None, "Declare that the models a private run learns from saw only public rows."
    ),
    "simulate_clients": Flag(int, "N", "Deal the rows to N federated clients on this machine."),
    "rounds": Flag(int, "N", "Rounds of --local-steps, in place of --epochs."),
    "local_steps": Flag(int, "N", "A client's steps in one round. By default, 10."),
    "set": Flag(list[str], "PART.KEY=VALUE", "One of a method's own options. Repeatable."),
    "config": Flag(str, "FILE.toml", "Read options from a file. Flags and --set win."),
    "resume": Flag(bool, None, "Start, continue or skip the run, as needed."),
    **flags.OVERWRITE,
    **flags.DATA,
}


_TASKS = typer.Argument(
    metavar="TASK...",
    help="A benchmark, example/tickets, a file, a folder or hf://owner/name. Several train one model.",
)


@command(FLAGS)
def train(tasks: Annotated[list[str], _TASKS], **given: Any) -> Output:
    """Fine-tune a model on a task, score it and save it as a run."""
    return summary(gluetune.train(*tasks, **keywords(given)))


def keywords(given: dict[str, Any]) -> dict[str, Any]:
    """The flags as `gluetune.train` takes them."""
    return {"options": dict(map(_setting, given.pop("set", []))), **given}


def _setting(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not equals:
        raise UsageError("bad_option", f"--set {text} has no value. Write PART.KEY=VALUE, as in lora.rank=4.")
    return name.strip(), value
