"""What is observed of a stored thing. make_fixtures.py records it once, and the tests observe it again."""

import csv
import json
import re
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, chdir, contextmanager
from pathlib import Path

import httpx

import gluetune

FIXTURES = Path(__file__).with_name("ada8fe7")
#: This stands in the fixtures' text files for the folder that holds them.
PLACEHOLDER = "@FIXTURES@"
_PATIENCE_SECONDS = 300


def answers(run, table, **options):
    """Return each row's prediction and probabilities."""
    rows = gluetune.predict(run, table, device="cpu", **options).rows
    return as_json([{key: row.get(key) for key in ("prediction", "probabilities")} for row in rows])


def scores(evaluation):
    return evaluation.model_dump(mode="json", include={"n", "metric", "score", "interval", "metrics"})


def summary(run):
    """Return what an opened run says about itself."""
    return scores(run) | run.model_dump(mode="json", include={"task", "method", "privacy", "federation"})


def standings(comparison):
    """Return a comparison's figures and verdicts, without its prose."""
    kept = {
        "tasks": ("name", "metric", "n"),
        "arms": ("name", "task", "runs", "score", "interval", "scores", "ranks"),
        "pairs": ("a", "b", "task", "difference", "interval", "p", "verdict"),
    }
    whole = comparison.to_json()
    return {part: [{key: row[key] for key in keys} for row in whole[part]] for part, keys in kept.items()}


def ranking(results):
    kept = {"name", "score", "interval", "ranks", "baseline", "method", "submitted"}
    return [row.model_dump(mode="json", include=kept) for row in results.rows]


def losses(run):
    entries = map(json.loads, Path(run, "log.jsonl").read_text("utf-8").splitlines())
    return [entry["loss"] for entry in entries if "loss" in entry]


def export_answers(folder, table):
    """Run the example on an export's card, as its users do, and have it answer the table's texts."""
    example = re.search(r"```python\n(.*?)```", (folder / "README.md").read_text("utf-8"), re.DOTALL)[1]
    names = {}
    with chdir(folder):
        exec(example, names)
        return as_json(names["predict"]([row["text"] for row in read_csv(table)]))


def read_csv(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def as_json(value):
    return json.loads(json.dumps(value))


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextmanager
def running(*arguments):
    """Keep a gluetune command going until the block ends."""
    process = subprocess.Popen([sys.executable, "-m", "gluetune", *map(str, arguments)])
    try:
        yield process
    finally:
        process.send_signal(signal.SIGTERM)
        try:
            process.wait(60)
        finally:
            process.kill()


@contextmanager
def served_board(folder):
    """Serve a board on loopback, and yield its address."""
    port = free_port()
    url, deadline = f"http://127.0.0.1:{port}", time.monotonic() + _PATIENCE_SECONDS
    with running("board", "serve", folder, "--port", port, "--workers", 0) as server:
        while not _is_healthy(url):
            assert server.poll() is None and time.monotonic() < deadline, "The board did not start."
            time.sleep(0.2)
        yield url


def _is_healthy(url):
    try:
        return httpx.get(f"{url}/health", trust_env=False).is_success
    except httpx.TransportError:
        return False


def call_board(method, url, token):
    response = httpx.request(method, url, headers={"Authorization": f"Bearer {token}"}, trust_env=False)
    return response.raise_for_status().json()


@contextmanager
def served_federation(folder, root):
    """Move a federation to a free port on loopback, serve it, and have its sites join with their tables."""
    port, sites = free_port(), sorted((folder / "sites").iterdir())
    for file in (folder / "federation.json", *(site / "site.json" for site in sites)):
        file.write_text(json.dumps(json.loads(file.read_bytes()) | {"port": port}))
    with ExitStack() as stack:
        stack.enter_context(running("federate", "serve", folder))
        for site in sites:
            table, model = root / f"tables/{site.name}.csv", root / "models/bert"
            stack.enter_context(running("federate", "join", site, table, "--model", model, "--device", "cpu"))
        yield
