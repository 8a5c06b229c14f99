"""The host under test, known only through its inventory, and the VM that the tests put on it."""

import json
import shlex
import subprocess
import sys
import time

import pytest

from lab.guest.demo import PYINFRA
from lab.guest.machine import LAB
from lab.programs import cache
from lab.real.inventory import VM_USER, linux_guest
from lab.real.linux_image import linux_image
from tests.lab.conftest import Run
from tests.rig.expect import succeeded

IMAGE_PATH = "/var/tmp/pyinfra-kubevirt-real-lab.qcow2"
SSH_OPTIONS = {
    "ssh_port": "Port",
    "ssh_user": "User",
    "ssh_key": "IdentityFile",
    "ssh_known_hosts_file": "UserKnownHostsFile",
}


def output_of(*command, **options):
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True, **options).stdout


class Target:
    def __init__(self, inventory, folder, expose_ports=list):
        hosts = json.loads(output_of(PYINFRA, "--json", inventory, "debug-inventory"))
        if len(hosts) != 1:
            pytest.exit(f"{inventory} has {len(hosts)} hosts, and these tests need exactly one.", 2)
        self.inventory, self.name, self.data = inventory, hosts[0]["name"], hosts[0]["data"]
        if any(value for key, value in self.data.items() if key.startswith("windows_vm_image_")):
            pytest.exit(f"these tests would restart the windows_vm_* guest of {inventory}.", 2)
        self.namespace = self.data.get("vm_namespace", "vms")
        self._expose_ports = expose_ports
        self._known_vms = folder / "known_hosts"
        # The key outlives the run, because the VM and its authorized key do too.
        self._vm_key = cache() / "real-vm-key"
        if not self._vm_key.exists():
            cache().mkdir(parents=True, exist_ok=True)
            output_of("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", self._vm_key)
        self.guest = linux_guest(IMAGE_PATH, self._vm_key.with_suffix(".pub").read_text())
        self.settings = {}

    def send_image(self, image=None, path=IMAGE_PATH):
        with (image or linux_image()).open("rb") as file:
            output_of(*self._ssh_command(), f"test -s {path} || cat > {path}", stdin=file)

    def pyinfra(self, deploy, *arguments):
        consent = [] if "--dry" in arguments else ["-y"]
        return self._run(
            PYINFRA, "--json", *consent, self.inventory, f"deploys/{deploy}.py", *arguments
        )

    def guest_command(self, action, *arguments, name=None):
        """The words of `pyinfra-kubevirt guest ACTION` for the tests' VM."""
        program = PYINFRA.with_name("pyinfra-kubevirt")
        return [program, "guest", action, self.inventory, name or self.guest["name"], *arguments]

    def act(self, action, *arguments, name=None):
        return succeeded(self._run(*self.guest_command(action, *arguments, name=name)))

    def doctor(self):
        program = PYINFRA.with_name("pyinfra-kubevirt")
        command = [program, "doctor", self.inventory, *self.data_options()]
        return subprocess.run(command, stdout=subprocess.PIPE, text=True).stdout

    def data_options(self):
        """Make the tests' VM the inventory's only guest, and add `settings`."""
        data = self.settings | {"guests": json.dumps([self.guest])}
        return [word for key, value in data.items() for word in ("--data", f"{key}={value}")]

    def _run(self, *command):
        report = self._known_vms.with_name("report.json")
        with (
            report.open("w") as json_file,
            subprocess.Popen(
                [*command, *self.data_options()],
                cwd=LAB.parent,
                stdin=subprocess.DEVNULL,
                stdout=json_file,
                stderr=subprocess.PIPE,
                text=True,
            ) as run,
        ):
            lines = []
            for line in run.stderr:  # An install takes long enough to be worth watching.
                sys.stderr.write(line)
                lines.append(line)
        self._expose_ports()
        return Run(run.returncode, "".join(lines), report.read_text())

    def try_sudo(self, script):
        command = [*self._ssh_command(), f"sudo -n sh -ec {shlex.quote(script)}"]
        return subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)

    def sudo(self, script):
        result = self.try_sudo(script)
        assert result.returncode == 0, f"`{script}` failed on {self.name}:\n{result.stderr}"
        return result.stdout

    def kubectl(self, arguments):
        return self.sudo(f"kubectl --kubeconfig /etc/kubernetes/admin.conf {arguments}")

    def get(self, what):
        return json.loads(self.kubectl(f"get -o json {what}"))

    def vm_endpoint(self):
        port = self.get(f"-n {self.namespace} service {self.guest['name']}-ssh")["spec"]["ports"][0]
        addresses = self.get("nodes")["items"][0]["status"]["addresses"]
        internal = next(each["address"] for each in addresses if each["type"] == "InternalIP")
        return self.data.get("node_public_address", internal), port["nodePort"]

    def in_vm(self, script, endpoint=None):
        """Wait for the VM to answer SSH through its Service, and run a script there as root."""
        address, port = endpoint or self.vm_endpoint()
        command = [
            *("ssh", "-F/dev/null", "-i", self._vm_key, "-p", str(port), "-oBatchMode=yes"),
            *("-oIdentitiesOnly=yes", "-oConnectTimeout=60", "-oKexAlgorithms=curve25519-sha256"),
            *("-oStrictHostKeyChecking=no", f"-oUserKnownHostsFile={self._known_vms}"),
            "-oServerAliveInterval=60",
            f"{VM_USER}@{address}",
            f"sudo sh -ec {shlex.quote(script)}",
        ]

        def answer():
            result = subprocess.run(
                command, stdin=subprocess.DEVNULL, capture_output=True, text=True
            )
            return result if result.returncode != 255 else None

        result = self.wait_for(f"the VM to answer SSH at {address}:{port}", answer)
        assert result.returncode == 0, f"`{script}` failed in the VM:\n{result.stderr}"
        return result.stdout

    def turn_off_cloud_init(self):
        """It has done its work, and would take half of each later boot without KVM."""
        self.in_vm("touch /etc/cloud/cloud-init.disabled")

    def wait_for(self, what, found):
        deadline = time.monotonic() + int(self.data.get("wait_timeout", 900))
        while not (result := found()):
            assert time.monotonic() < deadline, f"gave up waiting for {what}"
            time.sleep(10)
        return result

    def _ssh_command(self):
        data = self.data
        return [
            *("ssh", "-oBatchMode=yes", "-oConnectTimeout=60", "-oServerAliveInterval=30"),
            *([f"-F{data['ssh_config_file']}"] if "ssh_config_file" in data else []),
            *(f'-o{option}="{data[key]}"' for key, option in SSH_OPTIONS.items() if key in data),
            data.get("ssh_hostname", self.name),
        ]
