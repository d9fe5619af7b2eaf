"""An OpenAI-compatible server on loopback, whose replies and faults a test chooses."""

import json
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class ChatServer(ThreadingHTTPServer):
    """`reply(body)` returns the text, or a status with its JSON and headers, or None to never answer."""

    request_queue_size = 64

    def __init__(self, reply):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.reply, self.requests, self.keys, self.closing = reply, [], set(), threading.Event()
        self.url = f"http://127.0.0.1:{self.server_port}/v1"


def completion(text, finish_reason="stop"):
    message = {"role": "assistant", "content": text}
    choices = [{"index": 0, "message": message, "finish_reason": finish_reason}]
    return 200, {"choices": choices, "usage": {"prompt_tokens": 10, "completion_tokens": 2}}, {}


def failure(status, message="It failed", wait_ms=1, **details):
    return status, {"error": {"message": message, **details}}, {"retry-after-ms": str(wait_ms)}


def question(body):
    return body["messages"][-1]["content"]


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append(body)
        self.server.keys.add(self.headers["Authorization"])
        reply = self.server.reply(body)
        if reply is None:
            self.server.closing.wait()
            return
        status, content, headers = completion(reply) if isinstance(reply, str) else reply
        is_page = isinstance(content, str)
        data = (content if is_page else json.dumps(content)).encode()
        kind = "text/html" if is_page else "application/json"
        with suppress(ConnectionError):
            self.send_response(status)
            for name, value in {"Content-Type": kind, "Content-Length": len(data), **headers}.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(data)

    def log_message(self, *_):
        pass


@contextmanager
def serving(reply):
    with ChatServer(reply) as server:
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        try:
            yield server
        finally:
            server.closing.set()
            server.shutdown()
            thread.join()
