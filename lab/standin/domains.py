"""What a guest looks like from the lab's host: a QEMU process and `virsh`, in its launcher."""

import re
import subprocess
import threading
import time
from pathlib import Path

from lab.standin.api import Object
from lab.standin.cluster import Cluster, log
from lab.standin.objects import dig, is_deleting, labels_of, name_of, namespace_of, uid_of

# The guest takes five seconds to shut down. QEMU then lingers, so that a slow stand-in sees that.
_START = """
mkfifo /guest/button
printf '#!/bin/sh\\n[ "$2" = %s ] || exit 1\\n[ "$1" != shutdown ] || echo 1<>/guest/button\\n' \\
    "$1" >/bin/virsh
chmod +x /bin/virsh
qemu='printf qemu-kvm >/proc/self/comm; read x </guest/button
sleep 5; : >/guest/off; sleep 15; :'
sh -c "$qemu" qemu-kvm -name "guest=$1,debug-threads=on" </dev/null >/dev/null 2>&1 &
"""


def handler_is_awake() -> bool:
    for status in Path("/proc").glob("[0-9]*/stat"):
        try:
            if re.search(r" \(virt-handler\) [^TZ]", status.read_text()):
                return True
        except OSError:
            continue
    return False


class Domains:
    def __init__(self, cluster: Cluster) -> None:
        self.cluster = cluster
        self._started: set[str] = set()
        self._unseen: set[str] = set()

    def reconcile(self) -> None:
        from lab.standin.launcher import CREATED_BY, folder_of, grace_of  # it imports virt_handler

        for vmi in self.cluster.all("VirtualMachineInstance"):
            uid = uid_of(vmi)
            # A guest with no grace is never asked to shut down, so it is spared the cost.
            if dig(vmi, "status.phase") != "Running" or is_deleting(vmi) or not grace_of(vmi):
                continue
            folder = Path(folder_of(uid))
            if uid not in self._started and folder.exists():
                self._started.add(uid)
                pods = [p for p in self.cluster.all("Pod") if labels_of(p).get(CREATED_BY) == uid]
                threading.Thread(target=self._run, args=(vmi, pods, folder), daemon=True).start()
            elif (folder / "off").exists():
                self._report_shutdown(vmi)

    def _run(self, vmi: Object, pods: list[Object], folder: Path) -> None:
        for pod in pods:
            for compute in dig(pod, "status.containerStatuses", []):
                container = compute.get("containerID", "").rpartition("/")[2]
                enter = ["ctr", "-n", "k8s.io", "tasks", "exec", "--exec-id", "qemu", container]
                domain = f"{namespace_of(vmi)}_{name_of(vmi)}"
                subprocess.run([*enter, "sh", "-c", _START, "sh", domain], stdin=subprocess.DEVNULL)
        key = ("VirtualMachineInstance", name_of(vmi), namespace_of(vmi))
        while dig(self.cluster.get(*key), "metadata.uid") == uid_of(vmi):
            if (folder / "off").exists():
                self.cluster.wake()
            time.sleep(1)

    def _report_shutdown(self, vmi: Object) -> None:
        if handler_is_awake():
            self.cluster.set_status(vmi, vmi["status"] | {"phase": "Succeeded", "conditions": []})
        elif uid_of(vmi) not in self._unseen:
            self._unseen.add(uid_of(vmi))
            log.info("%s has shut itself down, unseen by virt-handler", name_of(vmi))
