"""Make the fixtures in ada8fe7/, and record what that release answers for each.

Run this against the code of commit ada8fe7 and no other, from the repository's root:

    git worktree add ../released ada8fe7
    PYTHONPATH=../released/src python -m tests.released.make_fixtures
"""

import hashlib
import itertools
import json
import os
import random
import shutil
import signal
import sqlite3
import tempfile
from contextlib import chdir, closing, suppress
from datetime import timedelta
from pathlib import Path
from unittest.mock import patch

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

import gluetune
from gluetune import board, sites
from tests.released import make_inputs, make_runs, observing
from tests.released.observing import FIXTURES, PLACEHOLDER

#: The hash of the released package's source files.
_RELEASED_SOURCE = "cf885e5a4bbba504"
_TEXT_SUFFIXES = {".json", ".jsonl", ".md", ".csv", ".html", ".tex", ".toml"}
_STOPPED_AT_STEP = 7
_STUDY = """\
format = 1
tasks = ["tables/lone.csv"]
seeds = [1, 2]

[train]
device = "cpu"
precision = "fp32"

[arms.lora]
model = "models/bert"
method = "lora"
steps = 30
batch_size = 8
lora.rank = 2
search.lr = [1e-4, 2e-2]

[arms.tfidf]
method = "tfidf"
tfidf.terms = 40
seed = 1
"""


def main():
    sources = sorted(Path(gluetune.__file__).parent.rglob("*.py"))
    if hashlib.sha256(b"".join(map(Path.read_bytes, sources))).hexdigest()[:16] != _RELEASED_SOURCE:
        raise SystemExit(f"{gluetune.__file__} is not from commit ada8fe7. See this script's docstring.")
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as temporary:
        root, scratch = Path(temporary, "fixtures").resolve(), Path(temporary, "scratch").resolve()
        os.environ["GLUETUNE_HOME"] = str(root / "home")
        make_inputs.write_models(root / "models")
        make_inputs.write_tables(root / "tables")
        (root / "gain.py").write_text(make_inputs.PLUGIN)
        expected = {
            "runs": _runs(root),
            "scored": _scored_runs(root),
            "comparison": _comparison(root),
            "unfinished": _unfinished_runs(root, scratch),
            "ledger": _ledger(root, scratch),
            "losses": _losses(root, scratch),
            "study": _study(root),
            "exports": _exports(root),
            "board": _board(root, scratch),
            "federation": _federation(root, scratch),
        }
        (root / "expected").mkdir()
        for name, content in expected.items():
            # One entry on each line keeps the files small and their differences readable.
            lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in content.items())
            (root / f"expected/{name}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
        _store(root)


def _train(keywords, **more):
    keywords = keywords | more
    return gluetune.train(*keywords.pop("tasks"), **keywords)


def _runs(root):
    expected = {}
    for name, keywords in make_runs.finished_runs(root).items():
        run = _train(keywords, out=root / "runs" / name)
        plugin = {"plugin": keywords["plugin"]} if "plugin" in keywords else {}
        tasks = [Path(task).relative_to(root / "tables").parts[0] for task in keywords["tasks"]]
        expected[name] = _observe_run(run, tasks, root, plugin)
    run = gluetune.ensemble(root / "runs/lora", root / "runs/cnn", out=root / "runs/ensemble")
    return expected | {"ensemble": _observe_run(run, ["reviews"], root, {})}


def _observe_run(run, tasks, root, options):
    asked = []
    for task in tasks:
        table = str(root / f"tables/{task}-new.csv")
        keywords = options | ({"as_task": task} if len(tasks) > 1 else {})
        answers = observing.answers(run.path, table, **keywords)
        scores = observing.scores(gluetune.evaluate(run.path, table, device="cpu", **keywords))
        asked.append({"table": table, "options": keywords, "answers": answers, "scores": scores})
    return {"options": options, "summary": observing.summary(run), "asked": asked}


def _scored_runs(root):
    task, predictions = root / "tables/reviews", root / "tables/predictions.csv"
    gluetune.predict(root / "runs/probe", task / "validation.csv", out=predictions)
    evaluated = gluetune.evaluate(root / "runs/adamix", task, device="cpu", out=root / "runs/evaluated")
    scored = gluetune.score(task, predictions, arm="another tool", out=root / "runs/scored")
    return {"evaluated": observing.scores(evaluated), "scored": observing.scores(scored)}


def _comparison(root):
    names = ["full", "lora", "cnn", "private-scored", "ensemble", "evaluated", "scored"]
    names += ["joint", "numeric-classes", "warm-start", "number", "probe-number"]
    names += ["multilabel", "tfidf-multilabel", "pair", "tfidf-pair"]
    comparison = gluetune.compare([root / "runs" / name for name in names])
    return {"runs": names, "standings": observing.standings(comparison)}


def _unfinished_runs(root, scratch):
    commands, expected = make_runs.unfinished_runs(root), {}
    # An earlier run on the same rows makes the ledger's total differ from the resumed run's own ε.
    _train(commands["private"], seed=1, out=scratch / "earlier")
    for name, keywords in commands.items():
        out = root / "unfinished" / name
        with _interrupting(), suppress(KeyboardInterrupt):
            _train(keywords, out=out)
        with _home_copy(root, scratch / name):
            run = _train(keywords, out=shutil.copytree(out, scratch / name / "run"), resume=True)
        assert run.resumed_from_step == _STOPPED_AT_STEP
        expected[name] = {"train": keywords, "resumed_from_step": run.resumed_from_step}
        if run.privacy:
            expected[name] |= {"privacy": run.privacy.model_dump(), "n": run.n}
        else:
            answers = observing.answers(run.path, root / "tables/reviews-new.csv")
            expected[name] |= {"scores": observing.scores(run), "losses": observing.losses(run)}
            expected[name] |= {"answers": answers}
    return expected


def _interrupting():
    """Press Ctrl-C during one of the optimizer's steps."""
    steps = itertools.count(1)
    return register_optimizer_step_post_hook(
        lambda *_: signal.raise_signal(signal.SIGINT) if next(steps) == _STOPPED_AT_STEP else None
    )


def _home_copy(root, folder):
    """Keep what is spent in the block out of the stored ledgers."""
    return patch.dict(os.environ, GLUETUNE_HOME=str(shutil.copytree(root / "home", folder / "home")))


def _ledger(root, scratch):
    keywords = make_runs.finished_runs(root)["private"] | {"seed": 1, "epsilon": 2}
    with _home_copy(root, scratch / "ledger"):
        run = _train(keywords, out=scratch / "ledger/run")
    return {"train": keywords, "privacy": run.privacy.model_dump()}


def _losses(root, scratch):
    return {
        name: {"train": keywords, "losses": observing.losses(_train(keywords, out=scratch / "seeded" / name))}
        for name, keywords in make_runs.seeded_runs(root).items()
    }


def _study(root):
    (root / "study.toml").write_text(_STUDY)
    study = gluetune.study(root / "study.toml", out=root / "study")
    assert not study.failed
    runs = [{key: getattr(run, key) for key in ("arm", "seed", "settings", "score")} for run in study.runs]
    return {"runs": runs, "standings": observing.standings(study.comparison)}


def _exports(root):
    (root / "exports").mkdir()
    table, expected = root / "tables/reviews-new.csv", {}
    for name, options in {
        "onnx": {"format": "onnx"},
        "onnx-int8": {"format": "onnx", "quantize": "int8"},
        "transformers": {"format": "transformers"},
    }.items():
        with chdir(root / "exports"):
            gluetune.export(root / "runs/lora", out=name, task=table, **options)
        answers = observing.export_answers(root / "exports" / name, table)
        expected[name] = {"options": options, "answers": answers}
    return expected


def _board(root, scratch):
    folder, tokens_file = root / "board", root / "board-tokens.csv"
    board.create(folder, root / "tables/hidden.csv", private=0.5, title="Reviews", seed=0)
    make_inputs.write_csv(scratch / "roster.csv", [{"name": name} for name in ("north", "south", "west")])
    board.invite(folder, scratch / "roster.csv", out=tokens_file)
    tokens = {row["name"]: row["token"] for row in observing.read_csv(tokens_file)}
    labels = {row["text"]: row["label"] for row in observing.read_csv(root / "tables/hidden.csv")}
    draw = random.Random(0)

    def predictions(share_known, path):
        rows = [
            {"id": row["id"], "prediction": labels[row["text"]] if draw.random() < share_known else "okay"}
            for row in observing.read_csv(scratch / "download/test.csv")
        ]
        make_inputs.write_csv(path, rows)
        return path

    with observing.served_board(folder) as url:
        board.download(url, out=scratch / "download", token=tokens["north"])
        for name, share_known in [("north", 0.3), ("north", 0.9), ("south", 0.6)]:
            file = predictions(share_known, scratch / "predictions.csv")
            board.submit(url, file, method=f"knows {share_known}", token=tokens[name])
        # The nomination is not the standing submission, so it changes the private ranking.
        account = observing.call_board("PUT", f"{url}/api/nomination/1", tokens["north"])
    board.baseline(folder, "majority", predictions(0, scratch / "predictions.csv"))
    predictions(1, root / "tables/board-answers.csv")
    public = observing.ranking(board.results(folder))
    with closing(sqlite3.connect(folder / "board.sqlite")) as database:
        database.execute("VACUUM")
    board.close(closed := shutil.copytree(folder, scratch / "closed"))
    return {
        "public": public,
        "private": observing.ranking(board.results(closed, private=True)),
        "account": {key: account[key] for key in ("name", "nomination", "remaining_in_total", "submissions")},
    }


def _federation(root, scratch):
    # A certificate normally lasts ten years from yesterday, which would tie the tests to a date.
    with (
        patch("gluetune.sites.keys._LIFETIME", timedelta(days=365 * 500)),
        patch("gluetune.sites.keys._CLOCK_SLACK", timedelta(days=365 * 20)),
    ):
        sites.init(root / "federation", sites="north,south")
    keywords = make_runs.train_options(root, "lora", "bert", steps=None, rounds=1, local_steps=4)
    del keywords["tasks"]
    keywords |= {"classes": "great,okay,terrible", "validation": str(root / "tables/reviews/validation.csv")}
    copy = shutil.copytree(root / "federation", scratch / "federation")
    with observing.served_federation(copy, root):
        run = sites.run(copy, out=scratch / "federated", **keywords)
    clients = [client.model_dump(include={"name", "rows", "failures"}) for client in run.federation.clients]
    answers = observing.answers(run.path, root / "tables/reviews-new.csv")
    return {"run": keywords, "clients": clients, "answers": answers}


def _store(root):
    shutil.rmtree(root / "home/cache", ignore_errors=True)
    shutil.rmtree(root / "__pycache__", ignore_errors=True)
    for file in filter(Path.is_file, root.rglob("*")):
        content = file.read_bytes()
        if file.suffix in _TEXT_SUFFIXES:
            file.write_bytes(content := content.replace(bytes(root), PLACEHOLDER.encode()))
        for path in (root.parent, Path(gluetune.__file__).parent, Path(torch.__file__).parents[1]):
            assert bytes(path) not in content, f"{file} holds the path {path}."
    shutil.rmtree(FIXTURES, ignore_errors=True)
    shutil.copytree(root, FIXTURES)


if __name__ == "__main__":
    main()
