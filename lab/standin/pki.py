"""A throwaway certificate authority."""

import datetime
import ipaddress
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

_PEM = serialization.Encoding.PEM


class Authority:
    """Keeps its key in a folder, so that a restart does not change it."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.folder, self.certificate = folder, folder / "ca.crt"
        self._name = x509.Name.from_rfc4514_string("CN=lab-ca")
        if self.certificate.exists():
            key = serialization.load_pem_private_key((folder / "ca.key").read_bytes(), None)
            assert isinstance(key, ec.EllipticCurvePrivateKey)
            self._key = key
        else:
            self._key = ec.generate_private_key(ec.SECP256R1())
            usage = x509.KeyUsage(True, False, False, False, False, True, True, False, False)
            self._sign("ca", self._name, self._key, x509.BasicConstraints(True, None), usage)

    def issue(self, name: str, *hosts: str, group: str = "lab") -> tuple[Path, Path]:
        """Return the paths of a new certificate and its key."""
        subject = x509.Name.from_rfc4514_string(f"CN={name},O={group}")
        names = [
            x509.IPAddress(ipaddress.ip_address(host)) if host[0].isdigit() else x509.DNSName(host)
            for host in hosts or [name]
        ]
        key = ec.generate_private_key(ec.SECP256R1())
        return self._sign(name, subject, key, x509.SubjectAlternativeName(names))

    def _sign(
        self,
        name: str,
        subject: x509.Name,
        key: ec.EllipticCurvePrivateKey,
        *extensions: x509.ExtensionType,
    ) -> tuple[Path, Path]:
        today, year = datetime.datetime.now(datetime.UTC), datetime.timedelta(days=365)
        builder = x509.CertificateBuilder(
            self._name,
            subject,
            key.public_key(),
            x509.random_serial_number(),
            today - year,
            today + 10 * year,
        )
        for extension in (
            *extensions,
            x509.SubjectKeyIdentifier.from_public_key(key.public_key()),
            x509.AuthorityKeyIdentifier.from_issuer_public_key(self._key.public_key()),
        ):
            builder = builder.add_extension(extension, isinstance(extension, x509.BasicConstraints))
        certificate, key_file = self.folder / f"{name}.crt", self.folder / f"{name}.key"
        key_format, plain = (
            serialization.PrivateFormat.TraditionalOpenSSL,
            serialization.NoEncryption(),
        )
        key_file.touch(0o600)
        key_file.write_bytes(key.private_bytes(_PEM, key_format, plain))
        certificate.write_bytes(builder.sign(self._key, hashes.SHA256()).public_bytes(_PEM))
        return certificate, key_file
