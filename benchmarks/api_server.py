"""Check `openai:NAME` against a real server on loopback, and against a mock that keeps failing.

    pip install "transformers[serving]"
    python benchmarks/api_server.py --data-dir FOLDER

`transformers serve` runs the model, and its answers are compared with those of local generation. The mock
knows every answer, so any score below 100 would be a reply that was lost or given to the wrong row.
"""

import argparse
import logging
import os
import random
import socket
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import httpx
from transformers import AutoTokenizer

import gluetune
from gluetune.runs.folder import RunFolder
from gluetune.runs.predictions import read_predictions

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.support.chat_server import failure, question, serving

FAULTS = {"429": failure(429, wait_ms=50), "500": failure(500, wait_ms=50), "timeout": None, "empty": ""}


@contextmanager
def transformers_serve(model):
    """Start the server on a free port of loopback, and yield its address."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "transformers.cli.transformers", "serve", model, "--dtype", "float32"]
    command += ["--device", "cpu", "--host", "127.0.0.1", "--port", str(port)]
    with subprocess.Popen(command, stdout=sys.stderr) as server:
        try:
            while not is_up(f"http://127.0.0.1:{port}/health"):
                if server.poll() is not None:
                    sys.exit("transformers serve did not start.")
                time.sleep(1)
            yield f"http://127.0.0.1:{port}/v1"
        finally:
            server.terminate()


def is_up(url):
    try:
        return httpx.get(url).is_success
    except httpx.TransportError:
        return False


def check_real_server(args, folder):
    asked = {"shots": args.shots, "limit": args.limit, "max_new_tokens": 8, "data_dir": args.data_dir}
    with transformers_serve(args.model) as url:
        remote = {"base_url": url, "concurrency": 4, **asked}
        api = gluetune.evaluate(f"openai:{args.model}", args.task, out=folder / "api", **remote)
        again = gluetune.evaluate(f"openai:{args.model}", args.task, **remote)
    local = gluetune.evaluate(
        args.model, args.task, answer_by="generation", precision="fp32", out=folder / "local", **asked
    )
    theirs, ours = (
        read_predictions(RunFolder(Path(each.run)).predictions("validation"))[1] for each in (api, local)
    )
    same = sum(a == b for a, b in zip(theirs, ours, strict=True))
    print(f"transformers serve: score {api.score:.1f}, {api.unparsed} unparsed, {api.usage}")
    print(f"  Local generation scores {local.score:.1f}, with the same answer on {same} of {api.n} rows.")
    shown = gluetune.prompts(args.model, args.task, answer_by="generation", **asked).rows
    tokens = AutoTokenizer.from_pretrained(args.model)(
        [row.prompt for row in shown], add_special_tokens=False
    )
    print(f"  The local prompts have {sum(map(len, tokens.input_ids))} tokens.")
    print(f"  Its answers: {dict(Counter(each.prediction for each in ours))}")
    print(f"  The same command again sent {again.usage.requests} requests.")


def check_mock(rows=400):
    rng, sent, emptied = random.Random(0), Counter(), set()

    def reply(body):
        fault = rng.choice(list(FAULTS)) if rng.random() < 0.3 else None
        if fault == "empty" and question(body) in emptied:  # Three in a row would rightly count as wrong.
            fault = None
        emptied.update([question(body)] * (fault == "empty"))
        sent[fault or "answer"] += 1
        number = int(question(body).partition("Number ")[2].split()[0])
        return FAULTS[fault] if fault else ("even", "odd")[number % 2]

    table = [
        {"text": f"Number {number} is here", "label": ("even", "odd")[number % 2]} for number in range(rows)
    ]
    with serving(reply) as server:
        result = gluetune.evaluate("openai:mock", table, base_url=server.url, request_timeout=2)
    print(
        f"Mock: score {result.score:.1f} on {result.n} rows, {result.unparsed} unparsed, after {dict(sent)}"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--task", default="glue/sst2")
    parser.add_argument("--data-dir", type=Path)
    parser.add_argument("--shots", type=int, default=2)
    parser.add_argument("--limit", type=int, default=20)
    args = parser.parse_args()
    logging.getLogger("gluetune").setLevel(logging.ERROR)
    os.environ.pop("OPENAI_API_KEY", None)
    with tempfile.TemporaryDirectory() as folder:
        os.environ["GLUETUNE_HOME"] = str(Path(folder, "home"))
        check_mock()
        check_real_server(args, Path(folder))


if __name__ == "__main__":
    main()
