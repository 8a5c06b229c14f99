"""Install the lab guest with the first release, and wait for its VM after a boot."""

import json
import subprocess
import tempfile

import pytest

from lab.guest.inventory import VM_NAME
from lab.guest.machine import LAB
from lab.standin.launcher import folder_of
from tests.lab.conftest import run_pyinfra
from tests.rig.expect import succeeded
from tests.rig.test_upgrade import PROOF_IMAGE, RELEASE

CHECKPOINT = "years-released"


def install(guest, commit=RELEASE):
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        archive = ["git", "archive", f"--output={folder}/code.tar", commit]
        if subprocess.run(archive, cwd=LAB.parent, capture_output=True).returncode:
            pytest.skip(f"git cannot give the released commit {commit}; it needs the full history")
        subprocess.run(["tar", "-xf", "code.tar"], cwd=folder, check=True)
        guest.reset()
        guest.up()
        patch.setenv("PYTHONPATH", f"{folder}/src")
        succeeded(run_pyinfra(guest, f"{folder}/deploys/site.py", gpu_proof_image=PROOF_IMAGE))
    guest.save(CHECKPOINT)


def instance(guest, name=VM_NAME):
    """The VM's instance, or None while there is none or the API is down."""
    found = guest.ssh(f"kubectl --request-timeout=30s -n vms get vmi {name} -o json")
    return None if found.returncode else json.loads(found.stdout)


def wait_for_the_vm(guest, name=VM_NAME):
    """Return its instance. Just after a boot, the API still shows the one from before."""

    def runs():
        launched = guest.ssh(f"ls {folder_of('*')}/environ").stdout
        vmi = instance(guest, name) if launched else None
        return bool(vmi) and vmi["metadata"]["uid"] in launched and _phase(vmi) == "Running"

    guest.wait_until(f"the VM {name}", runs, pause=5)
    return instance(guest, name)


def _phase(vmi):
    return vmi.get("status", {}).get("phase")
