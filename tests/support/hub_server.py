"""A stand-in for the Hugging Face hub's routes for data sets and files, on 127.0.0.1."""

import hashlib
import io
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pyarrow
import pyarrow.parquet
import pytest

from tests.support.benchmark_files import HUB_CLASSES, has_labels, made_up_rows

_COMMIT = "c0ffee" + "0" * 34


def parquet(rows, classes=None):
    """The bytes of a Parquet file, with the metadata in which `datasets` names the label's classes."""
    table = pyarrow.Table.from_pylist(rows)
    if "label" in table.column_names and table.schema.field("label").type == pyarrow.float64():
        table = table.set_column(table.column_names.index("label"), "label", table["label"].cast("float32"))
    if classes:
        features = {"label": {"names": list(classes), "_type": "ClassLabel"}}
        table = table.replace_schema_metadata({"huggingface": json.dumps({"info": {"features": features}})})
    sink = io.BytesIO()
    pyarrow.parquet.write_table(table, sink)
    return sink.getvalue()


class MockHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        #: By repository and then by path. A file that is None is listed, but answers 404.
        self.repos = {}
        #: Paths of which only the first half is delivered.
        self.cut_short = set()
        #: By path, the status and the error code that answer in place of the file.
        self.refusals = {}
        self.downloads = []
        #: By a tag and by its commit, that commit and its files.
        self.tagged = {}

    def tag(self, repo, name):
        """Keep the repository's present files under a tag, and return their commit."""
        commit = hashlib.sha1(name.encode()).hexdigest()
        self.tagged[name] = self.tagged[commit] = commit, dict(self.repos[repo])
        return commit

    def publish(self, repo, path, content):
        self.repos.setdefault(repo, {})[path] = content

    def publish_benchmark(self, benchmark):
        """The rows of `write_benchmarks`, as the hub stores them."""
        config = benchmark.hub_config
        for split in benchmark.sizes:
            rows = made_up_rows(benchmark, split)
            if not has_labels(benchmark, split) or config == "ax":
                hidden = {"answers": []} if config == "record" else {"label": -1}
                rows = [row | hidden for row in rows]
            elif config == "mrpc":
                rows = [row | {"idx": 9 * row["idx"] + 9} for row in rows]
            content = parquet(rows, HUB_CLASSES.get(config))
            self.publish(benchmark.hub_repo, f"{config}/{split}-00000-of-00001.parquet", content)

    def stop(self):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        route = self.path.partition("?")[0]
        if match := re.fullmatch(r"/api/datasets/([^/]+/[^/]+)", route):
            self._send_listing(match[1])
        elif match := re.fullmatch(r"(?:/datasets)?/([^/]+/[^/]+)/resolve/([^/]+)/(.+)", route):
            self._send_file(*match.groups())
        else:
            self._send(404)

    do_HEAD = do_GET

    def _send_listing(self, repo):
        if repo not in self.server.repos:
            return self._send(404, headers={"X-Error-Code": "RepoNotFound"})
        siblings = [{"rfilename": path} for path in ("README.md", *self.server.repos[repo])]
        return self._send(200, json.dumps({"id": repo, "sha": _COMMIT, "siblings": siblings}).encode())

    def _send_file(self, repo, revision, path):
        if path in self.server.refusals:
            status, code = self.server.refusals[path]
            return self._send(status, headers={"X-Error-Code": code})
        if repo not in self.server.repos:
            return self._send(404, headers={"X-Error-Code": "RepoNotFound"})
        if revision not in ("main", _COMMIT, *self.server.tagged):
            return self._send(404, headers={"X-Error-Code": "RevisionNotFound"})
        commit, files = self.server.tagged.get(revision, (_COMMIT, self.server.repos[repo]))
        content = files.get(path)
        if content is None:
            return self._send(404, headers={"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        headers = {"ETag": f'"{hashlib.sha256(content).hexdigest()}"', "X-Repo-Commit": commit}
        if self.command == "GET":
            self.server.downloads.append(path)
            if path in self.server.cut_short:
                content = content[: len(content) // 2]
        return self._send(200, content, headers)

    def _send(self, status, body=b"", headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextmanager
def serving_hub(cache):
    """Point this process and its children at an empty hub, with an empty cache in the folder `cache`."""
    from huggingface_hub import constants

    hub = MockHub()
    threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
    settings = {
        "HF_HUB_CACHE": str(cache / "hub"),
        "HF_ASSETS_CACHE": str(cache / "assets"),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_TELEMETRY": True,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("GLUETUNE_DATA", raising=False)
        patch.setenv("HF_ENDPOINT", hub.url)
        patch.setenv("no_proxy", "127.0.0.1")
        # huggingface_hub reads its variables once, on import.
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, hub.url)
        patch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        patch.setattr(constants, "ENDPOINT", hub.url)
        for name, value in settings.items():
            patch.setenv(name, str(value))
            patch.setattr(constants, name, value)
        try:
            yield hub
        finally:
            hub.stop()
