"""Measure whether pretraining helps a classifier that has few labels.

    python benchmarks/pretraining.py networks [NAME...] [--entities FILE]
    python benchmarks/pretraining.py domain TASK

`networks` pretrains each small network for ten minutes on SST-2's training text, and fine-tunes it on 2,000
rows, beside the same network and vocabulary with no pretraining. Without --entities, ERNIE's entities are the
names in the treebank's training sentences, with random vectors that stand in for a knowledge graph's.
`domain` continues distilroberta on the training text of TASK, a folder of splits, and fine-tunes it and the
original on 500 rows. In both, a model is pretrained once and fine-tuned with each seed, on the same rows.

Everything is kept under --out, so a stopped run goes on when its command is repeated.
"""

import argparse
import json
import re
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np

import gluetune
from gluetune.backbones.networks import NETWORKS
from gluetune.data.sources import open_dataset

NAME = re.compile(r"(?<=[a-z,] )[A-Z][a-z]{3,}(?: [A-Z][a-z]+)*")
HEADER = """\
| Model | Steps | Passes | Held-out loss | Without pretraining | With | Difference (95% interval) | Verdict |
|---|--:|--:|--:|--:|--:|--:|---|"""


def table_row(
    name: str, task: str, plain: Any, pretrained: gluetune.Pretraining, options: argparse.Namespace
) -> str:
    """Fine-tune both models with each seed, compare them, and return the table's row."""
    folder = options.out / name / "runs"
    training = {"method": "full+head", "limit": options.rows, "steps": options.fine_tuning_steps}
    for seed in range(options.seeds):
        for arm, model in (("without", plain), ("with", pretrained)):
            gluetune.train(
                task, model=model, seed=seed, out=folder / f"{arm}-{seed}", resume=True, **training
            )
    comparison = gluetune.compare(folder, out=folder.parent / "comparison.md", overwrite=True)
    before, after = (
        next(arm for arm in comparison.arms if Path(arm.folders[0]).name.startswith(prefix))
        for prefix in ("without-", "with-")
    )
    (pair,) = comparison.pairs
    sign = 1 if pair.a == after.name else -1
    ends = sorted(sign * end for end in pair.interval or ())
    interval = " to ".join(f"{end:+.1f}" for end in ends) or "none"
    verdict = {"a": sign, "b": -sign}.get(pair.verdict)
    cells = [
        name,
        f"{pretrained.steps:,}",
        f"{pretrained.epochs:.2f}",
        f"{pretrained.initial_loss:.2f} to {pretrained.loss:.2f}",
        f"{before.score:.1f}",
        f"{after.score:.1f}",
        f"{after.score - before.score:+.1f} ({interval})",
        {1: "helps", -1: "harms", None: pair.verdict}[verdict],
    ]
    return f"| {' | '.join(cells)} |"


def write_stand_in_entities(file: Path) -> Path:
    """Write the runs of capitalised words that occur twice inside the treebank's training sentences."""
    rows = open_dataset("sst/fine").split("train").examples
    found = Counter(name for row in rows for name in NAME.findall(row.fields["sentence"]))
    ordinary = {word for row in rows for word in row.fields["sentence"].split()}
    names = sorted(name for name, count in found.items() if count > 1 and name.lower() not in ordinary)
    vectors = np.random.default_rng(0).normal(0, 0.1, (len(names), 100)).round(4).tolist()
    file.parent.mkdir(parents=True, exist_ok=True)
    lines = (
        json.dumps({"name": name, "vector": vector}) for name, vector in zip(names, vectors, strict=True)
    )
    file.write_text("\n".join(lines), "utf-8")
    return file


def networks(options: argparse.Namespace) -> list[str]:
    rows = []
    for name in options.names or NETWORKS:
        settings = dict(setting.split("=", 1) for setting in options.set if setting.startswith(f"{name}."))
        if name == "ernie":
            table = options.entities or write_stand_in_entities(options.out / "entities.jsonl")
            settings["ernie.entities"] = str(table)
        shared = {"model": name, "options": settings, "limit": options.texts, "resume": True}
        folder = options.out / name
        plain = gluetune.pretrain(options.task, steps=0, out=folder / "untrained", **shared)
        pretrained = gluetune.pretrain(
            options.task, time_limit=options.time, out=folder / "pretrained", **shared
        )
        rows.append(table_row(name, options.task, plain, pretrained, options))
        print(rows[-1], flush=True)
    return rows


def domain(options: argparse.Namespace) -> list[str]:
    name = Path(options.model).name
    length = {"epochs": options.epochs, "limit": options.texts}
    pretrained = gluetune.pretrain(
        options.task, model=options.model, out=options.out / name / "pretrained", resume=True, **length
    )
    return [table_row(name, options.task, options.model, pretrained, options)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True)
    fresh, continued = commands.add_parser("networks"), commands.add_parser("domain")
    fresh.add_argument("names", nargs="*", metavar="NAME")
    fresh.add_argument("--task", default="glue/sst2")
    fresh.add_argument("--time", default="10m", help="of each pretraining")
    fresh.add_argument("--entities", help="ERNIE's table")
    fresh.add_argument("--set", action="append", default=[], metavar="NETWORK.KEY=VALUE")
    continued.add_argument("task", metavar="TASK")
    continued.add_argument("--model", default="distilbert/distilroberta-base")
    continued.add_argument("--epochs", type=float, help="of the pretraining, in place of its default")
    for command, experiment, rows in ((fresh, networks, 2000), (continued, domain, 500)):
        command.set_defaults(experiment=experiment)
        command.add_argument("--rows", type=int, default=rows, help="that have labels")
        command.add_argument("--seeds", type=int, default=3)
        command.add_argument("--texts", type=int, help="to pretrain on, in place of all")
        command.add_argument("--fine-tuning-steps", type=int, help="in place of train's default")
        command.add_argument("--out", type=Path, default=Path("runs", f"pretraining-{experiment.__name__}"))
    options = parser.parse_args()
    print("\n".join([HEADER, *options.experiment(options)]))


if __name__ == "__main__":
    main()
