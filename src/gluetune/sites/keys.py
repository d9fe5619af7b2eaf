"""Generate the coordinator's TLS certificate, and the keys with which sites prove who they are."""

from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import NamedTuple

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat, PublicFormat
from cryptography.x509.oid import ExtendedKeyUsageOID

from gluetune.errors import UsageError
from gluetune.sites.folders import as_ip

LOOPBACK = "127.0.0.1"
_LIFETIME, _CLOCK_SLACK = timedelta(days=3650), timedelta(days=1)
_SIGNS_CERTIFICATES = x509.KeyUsage(False, False, False, False, False, True, True, False, False)


class Certificates(NamedTuple):
    """The certificate authority's certificate, and the server's certificate and private key, all as PEM."""

    authority: bytes
    certificate: bytes
    key: bytes


def new_certificates(host: str) -> Certificates:
    """Return a new certificate authority, and a server certificate that it signs for `host` and loopback.

    The authority's key is then discarded, so it cannot be stolen.
    """
    signer, key = (ec.generate_private_key(ec.SECP256R1()) for _ in range(2))
    names = [x509.IPAddress(ip) if (ip := as_ip(name)) else x509.DNSName(name) for name in {host, LOOPBACK}]
    authority = (
        _certificate_builder("authority", signer, signer)
        .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
        .add_extension(_SIGNS_CERTIFICATES, critical=True)
    )
    server = (
        _certificate_builder("coordinator", key, signer)
        .add_extension(x509.SubjectAlternativeName(names), critical=False)
        .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
    )
    return Certificates(
        authority.sign(signer, hashes.SHA256()).public_bytes(Encoding.PEM),
        server.sign(signer, hashes.SHA256()).public_bytes(Encoding.PEM),
        key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()),
    )


def _certificate_builder(
    role: str, key: ec.EllipticCurvePrivateKey, signer: ec.EllipticCurvePrivateKey
) -> x509.CertificateBuilder:
    """Return an unsigned certificate of `key` for `role`, issued by the authority that holds `signer`."""
    now = datetime.now(UTC)
    validity = now - _CLOCK_SLACK, now + _LIFETIME
    issuer, subject = (x509.Name.from_rfc4514_string(f"CN=gluetune {name}") for name in ("authority", role))
    signer_id = x509.AuthorityKeyIdentifier.from_issuer_public_key(signer.public_key())
    return (
        x509.CertificateBuilder(issuer, subject, key.public_key(), x509.random_serial_number(), *validity)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
        .add_extension(signer_id, critical=False)
    )


def new_site_key() -> bytes:
    """Return a new private key for a site, in the OpenSSH format that Flower reads."""
    key = ec.generate_private_key(ec.SECP384R1())
    return key.private_bytes(Encoding.PEM, PrivateFormat.OpenSSH, NoEncryption())


def public_key(site_key: Path) -> str:
    """Return the public half of a site's key file, encoded as Flower does, since that compares bytes."""
    try:
        key = serialization.load_ssh_private_key(site_key.read_bytes(), None)
    except (OSError, ValueError, TypeError, UnsupportedAlgorithm):
        raise UsageError(
            "bad_folder", f"{site_key} cannot be read as a key. Ask the coordinator for the folder again."
        ) from None
    return key.public_key().public_bytes(Encoding.PEM, PublicFormat.SubjectPublicKeyInfo).decode()
