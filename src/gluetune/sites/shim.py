"""The only bundle that a site accepts. It has no code, and names the apps in the site's installed gluetune.

Its seal was made once by `seal`, whose key is never kept, so the public key vouches for these bytes alone.
After any change to the bundle, make `SEAL` anew.
"""

import hashlib
import io
import json
import threading
import time
import zipfile
from base64 import urlsafe_b64encode
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat

APP = "@gluetune/shim==1.0.0"
SIGNER = "gluetune"
PROJECT = """\
[project]
name = "shim"
version = "1.0.0"

[tool.flwr.app]
publisher = "gluetune"

[tool.flwr.app.components]
serverapp = "gluetune.sites.relay:server"
clientapp = "gluetune.sites.relay:client"
"""


class Seal(NamedTuple):
    public_key: str
    signed_at: int
    signature: str


SEAL = Seal(
    "ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIAPk7GsTrc7KCfBTyfgp7Zj9pzvrlegAqfbePbniCFUH",
    1798234550,
    "xIlHHvwFLiAeg4aeFwlSvdN3gNaPaI-Xrfhz5DmIJuvsMlqW_z1ZvMttlxIRho6gmqQOIMfIEpSqAqrjkCalBQ==",
)


def bundled(files: Mapping[str, str]) -> bytes:
    """In Flower's format, with no compression and no dates, so that the bytes are the same everywhere."""
    listing = "\n".join(
        f"{name},{hashlib.sha256(text.encode()).hexdigest()},{8 * len(text.encode())}"
        for name, text in files.items()
    )
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        for name, text in {**files, ".info/CONTENT": listing}.items():
            archive.writestr(zipfile.ZipInfo(name), text)
    return content.getvalue()


BUNDLE = bundled({"pyproject.toml": PROJECT})


def seal(bundle: bytes) -> Seal:
    key, now = Ed25519PrivateKey.generate(), int(time.time())
    signature = key.sign(now.to_bytes(8) + hashlib.sha256(bundle).digest())
    public = key.public_key().public_bytes(Encoding.OpenSSH, PublicFormat.OpenSSH)
    return Seal(public.decode(), now, urlsafe_b64encode(signature).decode())


@contextmanager
def offered() -> Iterator[str]:
    """Yields an address on loopback that stands in for Flower Hub, a SuperLink's one source of signatures."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Hub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{hub.server_port}"
        finally:
            hub.shutdown()


class _Hub(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        url = "http://{}:{}/shim".format(*self.connection.getsockname())
        vouching = {"public_key_id": SIGNER, "signed_at": SEAL.signed_at, "signature": SEAL.signature}
        self._send(json.dumps({"fab_url": url, "verifications": [vouching]}).encode())

    def do_GET(self) -> None:
        self._send(BUNDLE)

    def _send(self, body: bytes) -> None:
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_: object) -> None:
        pass
