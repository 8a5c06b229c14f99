"""What the tests of snapshots, backups and clones share: a guest with marks in all its parts."""

import hashlib
import re
import signal
from contextlib import contextmanager

from lab.rig import make_qcow2
from pyinfra_kubevirt.host import paths
from tests.rig.expect import command, succeeded
from tests.rig.site import program

IMAGE = "/srv/a.qcow2"
IMPORT, GUESTS = "deploys/s05_minio_cdi.py", "deploys/s07_windows_vm.py"
STACK = [f"deploys/{each}.py" for each in ("s03_storage", "s04_kubevirt", "s06_gpu")]
STORE = "/opt/local-path-provisioner/.pyinfra-kubevirt"
CONSENT = {"allow_guest_shutdown": True}
PASSWORD = "it's a $ecret `phrase`"
OFFSET = 5 << 20


def entry(name="cad", **changes):
    return {
        "name": name,
        "os": "linux",
        "tpm": True,
        "image_remote_path": IMAGE,
        "memory": "2Gi",
        "cloud_init": "#cloud-config\npassword: hunter2-in-user-data\n",
        "disks": [{"name": "data", "size": "64Mi"}],
    } | changes


def install(rig, **changes):
    make_qcow2(rig.hosts[0].path(IMAGE))
    rig.data.update(guests=[entry(**changes)], guest_boot_timeout=0)
    succeeded(rig.pyinfra(*STACK, IMPORT, GUESTS))


def guest(rig, action, *arguments, exits=0, **data):
    result = command(rig, "guest", action, rig.inventory(**data), *arguments)
    assert result.returncode == exits, result.stdout + result.stderr
    return result.stdout + result.stderr


def refusal(rig, code, action, *arguments, exits=1, **data):
    output = guest(rig, action, *arguments, exits=exits, **data)
    assert set(re.findall(r"error \[([a-z-]+)\]", output)) == {code}, output
    return output


def machine(rig, name="cad"):
    return rig.api.get("VirtualMachine", name, "vms")


def instance_uid(rig, name="cad"):
    """The uid of the guest's running instance, or None."""
    vmi = rig.api.get("VirtualMachineInstance", name, "vms") or {}
    return vmi["metadata"]["uid"] if vmi.get("status", {}).get("phase") == "Running" else None


def identity(rig, name="cad"):
    domain = machine(rig, name)["spec"]["template"]["spec"]["domain"]
    mac = domain["devices"]["interfaces"][0]["macAddress"]
    return domain["firmware"]["uuid"], domain["firmware"]["serial"], mac


def state_folder(rig, name="cad"):
    [claim] = rig.api.list("PersistentVolumeClaim", "vms", f"persistent-state-for={name}")
    return rig.volume(claim["metadata"]["name"], "vms").parent


def disks(rig, name="cad"):
    return [rig.volume(f"{name}-{suffix}", "vms") for suffix in ("disk", "disk-data")]


def write(rig, text, name="cad"):
    """Do what a running guest would: write to each disk, to its EFI variables and to its TPM."""
    for number, disk in enumerate(disks(rig, name)):
        with disk.open("r+b") as file:
            file.seek(OFFSET)
            file.write(f"{text} on disk {number}".encode().ljust(64))
    tpm = f"swtpm/{identity(rig, name)[0]}/tpm2/tpm2-00.permall"
    for path in (f"nvram/{name}_VARS.fd", tpm, f"swtpm-localca/{text}.pem"):
        (state_folder(rig, name) / path).parent.mkdir(parents=True, exist_ok=True)
        (state_folder(rig, name) / path).write_text(text)


def content(rig, name="cad"):
    """The digest of every file of the guest, under names that do not depend on the guest's."""
    state = state_folder(rig, name)
    files = {f"disk {number}": disk for number, disk in enumerate(disks(rig, name))}
    for path in (
        each for each in state.rglob("*") if each.is_file() and ".incoming" not in each.parts
    ):
        files[str(path.relative_to(state)).replace(f"/{name}_VARS", "/OWN_VARS")] = path
    return {key: hashlib.sha256(path.read_bytes()).hexdigest() for key, path in files.items()}


def leftovers(rig):
    """Whatever an action made on the host for its own use, and has not deleted."""
    parent = rig.hosts[0].path(STORE).parent
    found = [*parent.glob("*/.incoming"), *parent.glob("*/.probe"), *parent.glob(".py*/*")]
    return [path for path in found if path.name != "snapshots"]


@contextmanager
def untouched(rig):
    """The block must leave the guest running, with the same data, and clean up after itself."""
    before = instance_uid(rig), content(rig)
    yield
    assert (instance_uid(rig), content(rig)) == before
    assert leftovers(rig) == []


def reflinks(rig, while_copying=":"):
    """Make cp succeed with --reflink=always, as on XFS. tests/lab has the real thing."""
    return program(
        rig,
        "cp",
        f'case "$*" in *--reflink=always*disk.img*) {while_copying};; esac\n'
        'for word; do shift; [ "$word" = --reflink=always ] || set -- "$@" "$word"; done\n'
        'exec /bin/cp "$@"',
    )


def agent_log(rig):
    path = rig.hosts[0].path(f"/run/standin/{instance_uid(rig)}/agent.log")
    return path.read_text().replace("guest-fsfreeze-", "").split() if path.exists() else []


def killed(rig, step, action, *arguments):
    """Run the command until it dies at that step. False if it has fewer, and so has finished."""
    result = rig.run(
        "python", "tests/rig/dying.py", step, "guest", action, rig.inventory(), *arguments
    )
    print(f"{action}, step {step}: {result.output}")
    assert result.returncode in (0, -signal.SIGKILL), result.output
    return result.returncode != 0


def is_unfinished(rig, name="cad"):
    return "pyinfra-kubevirt/unfinished" in machine(rig, name)["metadata"].get("annotations", {})


def is_attaching(rig):
    return rig.hosts[0].path(paths.KEPT_DISKS).exists()


def folders(rig):
    return len(list(rig.hosts[0].path(paths.LOCAL_PATH).glob("pvc-*")))
