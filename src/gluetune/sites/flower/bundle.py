"""The only Flower app bundle (FAB) that a site accepts, and its signature.

The bundle has no code: it only names the apps in the site's installed gluetune. `sign` made its signature
once and discarded the private key, so the public key vouches for these bytes alone. Any change to the bundle
needs a new `SIGNATURE`, which sites with an earlier gluetune would refuse.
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


class Signature(NamedTuple):
    """An Ed25519 signature of a bundle, with the public key and the Unix time that Flower checks it by."""

    public_key: str
    signed_at: int
    signature: str


SIGNATURE = Signature(
    "ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIAPk7GsTrc7KCfBTyfgp7Zj9pzvrlegAqfbePbniCFUH",
    1798234550,
    "xIlHHvwFLiAeg4aeFwlSvdN3gNaPaI-Xrfhz5DmIJuvsMlqW_z1ZvMttlxIRho6gmqQOIMfIEpSqAqrjkCalBQ==",
)


def build_bundle(files: Mapping[str, str]) -> bytes:
    """Pack `files` as a Flower app bundle, without compression or dates so that the bytes never vary."""
    listing = "\n".join(
        f"{name},{hashlib.sha256(text.encode()).hexdigest()},{8 * len(text.encode())}"
        for name, text in files.items()
    )
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        for name, text in {**files, ".info/CONTENT": listing}.items():
            archive.writestr(zipfile.ZipInfo(name), text)
    return content.getvalue()


BUNDLE = build_bundle({"pyproject.toml": PROJECT})


def sign(bundle: bytes) -> Signature:
    """Sign `bundle` as Flower expects, with a new key that is then discarded."""
    key, now = Ed25519PrivateKey.generate(), int(time.time())
    signature = key.sign(now.to_bytes(8) + hashlib.sha256(bundle).digest())
    public = key.public_key().public_bytes(Encoding.OpenSSH, PublicFormat.OpenSSH)
    return Signature(public.decode(), now, urlsafe_b64encode(signature).decode())


@contextmanager
def serving_bundle() -> Iterator[str]:
    """Serve the bundle and its signature on loopback during the block, and yield the server's URL.

    The server stands in for Flower Hub, which is the only place from which a SuperLink takes signatures.
    """
    with ThreadingHTTPServer(("127.0.0.1", 0), _HubHandler) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{hub.server_port}"
        finally:
            hub.shutdown()


class _HubHandler(BaseHTTPRequestHandler):
    """Answers a POST with the bundle's URL and signature, and a GET with the bundle, as Flower Hub does."""

    def do_POST(self) -> None:
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        url = "http://{}:{}/shim".format(*self.connection.getsockname())
        _, signed_at, signature = SIGNATURE
        verification = {"public_key_id": SIGNER, "signed_at": signed_at, "signature": signature}
        self._send(json.dumps({"fab_url": url, "verifications": [verification]}).encode())

    def do_GET(self) -> None:
        self._send(BUNDLE)

    def _send(self, body: bytes) -> None:
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_: object) -> None:
        pass
