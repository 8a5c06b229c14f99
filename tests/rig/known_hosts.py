"""Lets SSH trust a host that it reaches through a relay."""

from pathlib import Path


def also_at(host, port, folder):
    """The path of a known_hosts file that has the host's key under this port too."""
    line, known = Path(host.data["ssh_known_hosts_file"]).read_text(), folder / "known_hosts"
    known.write_text(line + line.replace(f":{host.port}", f":{port}"))
    return str(known)
