"""The coordinator's certificate, and the keys by which it knows the sites."""

from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import NamedTuple

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat, PublicFormat
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from gluetune.errors import UsageError
from gluetune.sites.folders import as_ip

LOOPBACK = "127.0.0.1"
_LIFETIME, _CLOCK_SLACK = timedelta(days=3650), timedelta(days=1)
_SIGNS_CERTIFICATES = x509.KeyUsage(False, False, False, False, False, True, True, False, False)


class Certified(NamedTuple):
    authority: bytes
    certificate: bytes
    key: bytes


def certify(host: str) -> Certified:
    """The authority's key signs this one certificate and is then forgotten, so it cannot be stolen."""
    signer, key = (ec.generate_private_key(ec.SECP256R1()) for _ in range(2))
    names = [x509.IPAddress(ip) if (ip := as_ip(own)) else x509.DNSName(own) for own in {host, LOOPBACK}]
    authority = (
        _certificate("authority", signer, signer)
        .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
        .add_extension(_SIGNS_CERTIFICATES, critical=True)
    )
    server = (
        _certificate("coordinator", key, signer)
        .add_extension(x509.SubjectAlternativeName(names), critical=False)
        .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
    )
    return Certified(
        authority.sign(signer, hashes.SHA256()).public_bytes(Encoding.PEM),
        server.sign(signer, hashes.SHA256()).public_bytes(Encoding.PEM),
        key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()),
    )


def _certificate(
    role: str, key: ec.EllipticCurvePrivateKey, signer: ec.EllipticCurvePrivateKey
) -> x509.CertificateBuilder:
    now = datetime.now(UTC)
    issuer, subject = (
        x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, f"gluetune {own}")]) for own in ("authority", role)
    )
    return (
        x509.CertificateBuilder(
            issuer,
            subject,
            key.public_key(),
            x509.random_serial_number(),
            now - _CLOCK_SLACK,
            now + _LIFETIME,
        )
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
        .add_extension(
            x509.AuthorityKeyIdentifier.from_issuer_public_key(signer.public_key()), critical=False
        )
    )


def new_site_key() -> bytes:
    key = ec.generate_private_key(ec.SECP384R1())
    return key.private_bytes(Encoding.PEM, PrivateFormat.OpenSSH, NoEncryption())


def public_key(site_key: Path) -> str:
    """Spelled as Flower spells it, since it compares keys byte by byte."""
    try:
        key = serialization.load_ssh_private_key(site_key.read_bytes(), None)
    except (OSError, ValueError, TypeError, UnsupportedAlgorithm):
        raise UsageError(
            "bad_folder", f"{site_key} cannot be read as a key. Ask the coordinator for the folder again."
        ) from None
    return key.public_key().public_bytes(Encoding.PEM, PublicFormat.SubjectPublicKeyInfo).decode()
