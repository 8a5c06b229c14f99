"""A real RDP server on loopback. Debian's xrdp is unpacked, not installed: no service starts."""

import os
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from lab.programs import ensure
from lab.rig.running import accepts, wait_until
from lab.standin.processes import end, free_port, spawn
from lab.unpacked import unpacked

_CONFIG = """[Globals]
port=tcp://127.0.0.1:{port}
fork=true
security_layer={security}
crypt_level=high
certificate={folder}/cert.pem
key_file={folder}/key.pem
[Logging]
LogFile={folder}/xrdp.log
EnableSyslog=false
"""


@contextmanager
def serving(security: str = "negotiate") -> Iterator[int]:
    """Yields the port. `security` is xrdp's security_layer: negotiate, tls or rdp."""
    root = unpacked("xrdp")
    libraries = [*root.glob("usr/lib/*-linux-*"), *root.glob("lib/*-linux-*")]
    libraries += root.glob("usr/lib/*/xrdp")
    environment = os.environ | {"LD_LIBRARY_PATH": ":".join(map(str, libraries))}
    port = free_port("127.0.0.1")
    with tempfile.TemporaryDirectory() as folder:
        certificate = (
            "req -x509 -newkey rsa:2048 -nodes -subj /CN=xrdp -keyout key.pem -out cert.pem"
        )
        subprocess.run(
            ["openssl", *certificate.split()], cwd=folder, check=True, capture_output=True
        )
        config = _CONFIG.format(port=port, security=security, folder=folder)
        Path(folder, "xrdp.ini").write_text(config)
        keygen = [str(root / "usr/bin/xrdp-keygen"), "xrdp", f"{folder}/rsakeys.ini"]
        subprocess.run(keygen, env=environment, check=True, capture_output=True)
        server = spawn(
            *(ensure() / "bwrap", "--die-with-parent", "--unshare-pid", "--dev-bind", "/", "/"),
            # It insists on finding its keys in /etc/xrdp.
            *("--tmpfs", "/etc", "--bind", folder, "/etc/xrdp"),
            *(root / "usr/sbin/xrdp", "--nodaemon"),
            env=environment,
            stdout=subprocess.PIPE,
        )
        try:
            wait_until(lambda: server.poll() is not None or accepts("127.0.0.1", port), "xrdp")
            if server.poll() is not None:
                raise RuntimeError(f"xrdp did not start: {server.communicate()[0]!r}")
            yield port
        finally:
            end(server)
