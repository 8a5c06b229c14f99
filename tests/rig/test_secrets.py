"""No secret shows in any output, in any command line, or in a file left on the controller."""

import base64
import threading
from contextlib import contextmanager, suppress
from pathlib import Path

import yaml

from lab.rig import Card, make_qcow2
from lab.standin.uploads import TOKEN_PREFIX
from tests.rig.apt_repository import bare_rig
from tests.rig.expect import succeeded

SITE = "deploys/site.py"
LOUD = ("--diff", "-vvv", "--debug", "--debug-all")
MARKER = "cloud-init-marker-7f3a"


def encoded(text):
    return base64.b64encode(text.encode()).decode()


@contextmanager
def sampled(look):
    """All that `look` finds at some moment. A kill at that moment would have left it there."""
    seen, done = set(), threading.Event()

    def sample():
        while not done.wait(0.05):
            with suppress(OSError):
                for path in look():
                    with suppress(OSError):
                        seen.add(path.read_bytes().decode(errors="replace"))

    thread = threading.Thread(target=sample)
    thread.start()
    try:
        yield seen
    finally:
        done.set()
        thread.join()


def test_no_marker_is_found():
    user_data = f"#cloud-config\npassword: {MARKER}\n"
    guests = [
        {
            "name": name,
            "os": "linux",
            "image_remote_path": f"/srv/{name}",
            "cloud_init": user_data,
            "gpus": 0,
        }
        for name in ("uploaded", "stored")
    ]
    with (
        bare_rig({"plane": [Card()], "worker": []}) as rig,
        # The hosts' sandboxes share this machine's process list.
        sampled(lambda: Path("/proc").glob("[0-9]*/cmdline")) as processes,
        sampled(lambda: rig.home.rglob("*")) as files,
    ):
        for guest in guests:
            make_qcow2(rig.hosts[0].path(guest["image_remote_path"]))
        by_minio = {"guests": guests, "image_import_route": "minio"}
        runs = [
            rig.pyinfra(SITE, *LOUD, guests=guests[:1]),
            rig.pyinfra(SITE, "--dry", *LOUD, **by_minio),
            rig.pyinfra(SITE, *LOUD, **by_minio),
            rig.pyinfra(SITE, "--dry", "--debug-facts", *LOUD, **by_minio),
            rig.pyinfra(SITE, "--dry", "--debug-operations", **by_minio),
            rig.run("pyinfra-kubevirt", "doctor", rig.inventory(**by_minio)),
        ]
        output = "".join(map(succeeded, runs))
        [store] = rig.api.list("Pod", "minio")
        assert store["spec"]["nodeName"] == "plane", "a worker can be removed"
        key = yaml.safe_load(rig.server.kubeconfig.read_text())["users"][0]["user"][
            "client-key-data"
        ]
        password = rig.api.get("Secret", "minio-root", "minio")["data"]["MINIO_ROOT_PASSWORD"]
        secrets = {
            "admin key": key[80:140],
            "admin key as PEM": base64.b64decode(key).decode().splitlines()[2],
            "join token": rig.hosts[1].path("/run/rig/token").read_text().strip()[7:],
            "store password": base64.b64decode(password).decode(),
            "store password as sent": password,
            "upload token": TOKEN_PREFIX,
            "user data": MARKER,
            "user data as sent": encoded(user_data),
        }
        files |= {
            each.read_text(errors="replace") for each in rig.home.rglob("*") if each.is_file()
        }
        places = {
            "output": output,
            "process list": "".join(
                [*processes, *(c for host in rig.hosts for c in host.commands())]
            ),
            "controller": "".join(list(files)),
        }
    assert "curl" in places["process list"] and "kubeadm" in places["process list"]
    assert files
    found = [
        (what, where) for what, s in secrets.items() for where, text in places.items() if s in text
    ]
    assert found == []
