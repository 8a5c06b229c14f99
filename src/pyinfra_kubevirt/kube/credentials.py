"""A kubeconfig, turned into a TLS context without leaving its key on the controller's disk."""

import base64
import ssl
import tempfile
from dataclasses import dataclass, field
from typing import Self
from urllib.parse import urlsplit

import yaml
from cryptography.hazmat.primitives import serialization

from pyinfra_kubevirt import yamlio
from pyinfra_kubevirt.findings import Refusal
from pyinfra_kubevirt.objects import Object


@dataclass(frozen=True)
class Credentials:
    host: str
    port: int
    tls: ssl.SSLContext
    server_name: str
    headers: dict[str, str] = field(default_factory=dict, repr=False)

    @classmethod
    def from_kubeconfig(cls, text: str, *, origin: str) -> Self:
        try:
            [config] = yamlio.load_all(text)
            context = _named(config, "context", config["current-context"])
            cluster = _named(config, "cluster", context["cluster"])
            user = _named(config, "user", context["user"])
            server = urlsplit(cluster["server"])
            tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
            tls.load_verify_locations(cadata=_data(cluster, "certificate-authority").decode())
            _load_identity(tls, _data(user, "client-certificate"), _data(user, "client-key"))
            host = str(server.hostname)
            return cls(host, server.port or 443, tls, cluster.get("tls-server-name", host))
        except (yaml.YAMLError, LookupError, TypeError, ValueError, ssl.SSLError) as error:
            # The error's own text could quote the key.
            raise Refusal.of(
                "kubeconfig-invalid",
                f"{origin} is not a usable kubeconfig ({type(error).__name__})",
                "Restore it: `sudo kubeadm init phase kubeconfig admin` writes a missing one.",
            ) from None


def _named(config: Object, section: str, name: str) -> Object:
    entries: dict[str, Object] = {each["name"]: each[section] for each in config[f"{section}s"]}
    return entries[name]


def _data(entry: Object, key: str) -> bytes:
    return base64.b64decode(entry[f"{key}-data"])


def _load_identity(tls: ssl.SSLContext, certificate: bytes, key: bytes) -> None:
    """`ssl` reads keys only from files, so the file gets one that only we can decrypt."""
    password = ssl.RAND_bytes(32).hex().encode()
    encrypted = serialization.load_pem_private_key(
        key, None, unsafe_skip_rsa_key_validation=True
    ).private_bytes(
        serialization.Encoding.PEM,
        serialization.PrivateFormat.PKCS8,
        serialization.BestAvailableEncryption(password),
    )
    with tempfile.NamedTemporaryFile() as file:
        file.write(certificate + b"\n" + encrypted)
        file.flush()
        tls.load_cert_chain(file.name, password=password)
