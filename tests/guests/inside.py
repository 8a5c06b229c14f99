"""A rig whose guests really boot, and scripts that run inside them."""

import shlex
import subprocess
import time

from lab.real.linux_image import linux_image
from lab.rig.host import write_key
from tests.rig.expect import succeeded

IMAGE = "/srv/debian.qcow2"
BOOT_SECONDS = 600
EFI_VARIABLE = "/sys/firmware/efi/efivars/Mark-6c616230-0000-4000-8000-000000000014"
TPM_INDEX = "0x1500014"
IDENTITY = "cd /sys/class; cat dmi/id/product_uuid dmi/id/product_serial net/en*/address"


def prepare(rig):
    """Install everything below the guests, and put the image on the host."""
    rig.hosts[0].path(IMAGE).parent.mkdir(exist_ok=True)
    rig.hosts[0].path(IMAGE).write_bytes(linux_image().read_bytes())
    rig.data.update(wait_timeout=BOOT_SECONDS, guest_boot_timeout=BOOT_SECONDS)
    stages = ("s03_storage", "s04_kubevirt", "s06_gpu")
    succeeded(rig.pyinfra(*(f"deploys/{each}.py" for each in stages)))


class Login:
    """A key that only `ssh_keys` brings into the guest."""

    def __init__(self, folder):
        self._key = folder / "key"
        self.public_key = write_key(self._key)

    def declare(self, name, **keys):
        return {
            "name": name,
            "os": "linux",
            "image_remote_path": IMAGE,
            "cpus": 1,
            "memory": "512Mi",
            "tpm": True,
            "expose": "node-port",
            "ssh_keys": [self.public_key],
            **keys,
        }

    def run(self, rig, name, script):
        """Wait for the guest to answer SSH through its Service, and run a script there as root."""
        port = rig.api.get("Service", f"{name}-ssh", "vms")["spec"]["ports"][0]["nodePort"]
        client = [
            *(rig.server.bin / "ssh", "-Fnone", "-i", self._key, "-p", str(port)),
            *("-oBatchMode=yes", "-oIdentitiesOnly=yes", "-oKexAlgorithms=curve25519-sha256"),
            *("-oStrictHostKeyChecking=no", "-oUserKnownHostsFile=/dev/null", "-oLogLevel=ERROR"),
            *("-oConnectTimeout=10", f"debian@{rig.hosts[0].address}"),
            f"echo logged in; sudo sh -ec {shlex.quote(script)}",
        ]
        deadline = time.monotonic() + BOOT_SECONDS
        while True:
            result = subprocess.run(
                client,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                timeout=BOOT_SECONDS,
            )
            if result.stdout.startswith("logged in\n"):
                assert result.returncode == 0, f"`{script}` failed in {name}:\n{result.stderr}"
                return result.stdout.splitlines()[1:]
            assert time.monotonic() < deadline, f"{result.stderr}\n{_consoles(rig)}"
            time.sleep(1)


def _consoles(rig):
    logs = rig.hosts[0].path("/run/standin").glob("*/console")
    return "\n".join(log.read_text(errors="replace")[-2000:] for log in logs)


def write_marks(word):
    """A script that leaves a word of six letters in a file, an EFI variable and the TPM."""
    # The first four bytes of an EFI variable are its attributes; 7 makes it outlast a power-off.
    return f"""
    echo {word} > /root/mark
    test ! -e {EFI_VARIABLE} || chattr -i {EFI_VARIABLE}
    /usr/bin/printf '\\007\\0\\0\\0{word}' > {EFI_VARIABLE}
    tpm2_nvreadpublic {TPM_INDEX} || tpm2_nvdefine {TPM_INDEX} -C o -s 6 -a 'ownerread|ownerwrite'
    printf {word} | tpm2_nvwrite {TPM_INDEX} -C o -i-
    """


READ_MARKS = f"""
cat /root/mark || echo none
cat {EFI_VARIABLE} > /run/variable && tail -c +5 /run/variable || printf none; echo
tpm2_nvread {TPM_INDEX} -C o -s 6 || printf none; echo
"""
