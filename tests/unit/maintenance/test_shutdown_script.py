"""The script that systemd runs as the host goes, among processes of a PID namespace of its own."""

import subprocess

import pytest

from lab import programs
from pyinfra_kubevirt.templates import render

# /proc is made by hand, since only so can a process seem to be in a pod. The real one is at /mnt.
HOST = r"""
mkdir -p /proc/sys/kernel/random; echo id >/proc/sys/kernel/random/uuid
process() {
    sleep 60 >/dev/null 2>&1 &
    mkdir /proc/$!; echo $! >"$3.pid"; echo "$1" >/proc/$!/comm
    printf '%s\0-name\0guest=%s,debug-threads=on\0' "$1" "$3" >/proc/$!/cmdline
    printf '0::/%s.slice/cri-containerd-%064d.scope\n' "$2" $! >/proc/$!/cgroup
}
process virt-handler kubepods handler
process virt-launcher kubepods launcher
process qemu-system-x86 machine of-libvirt
for name in $GUESTS; do process qemu-kvm kubepods $name; done
PATH=$PWD:$PATH sh script 4; echo "exit $?"
sleep 0.2
for name in handler launcher of-libvirt; do
    grep -qs 'sleep) S' /mnt/$(cat $name.pid)/stat && echo "$name runs"
done
"""
CTR = r"""#!/bin/sh
shift 6; pid=$(cat "$4.pid")
[ "$1" = "$(printf %064d "$pid")" ] && [ -z "$NO_VIRSH" ] || exit 1
echo "$3 $4, handler $(cut -d' ' -f3 /mnt/$(cat handler.pid)/stat)" >>calls
case $3.$4 in
    shutdown.vms_paused) exit 1 ;;
    shutdown.vms_deaf) ;;
    *.vms_hung) exec sleep 20 2>/dev/null ;;
    shutdown.*) rm -r /proc/$pid ;;
esac
"""


@pytest.fixture
def shut_down(tmp_path):
    (tmp_path / "script").write_bytes(render("shutdown.sh").content)
    (tmp_path / "calls").touch()
    for name, text in {"ctr": CTR, "systemctl": "#!/bin/sh\necho $STATE\n"}.items():
        (tmp_path / name).write_text(text)
        (tmp_path / name).chmod(0o755)

    def run(guests, **variables):
        sandbox = [
            *(programs.ensure() / "bwrap", "--unshare-user", "--unshare-pid", "--die-with-parent"),
            *("--ro-bind", "/", "/", "--dev", "/dev", "--proc", "/mnt", "--tmpfs", "/proc"),
            *("--tmpfs", "/run", "--bind", tmp_path, tmp_path, "--chdir", tmp_path),
        ]
        env = {"PATH": "/usr/bin:/bin", "STATE": "stopping", "GUESTS": guests} | variables
        result = subprocess.run(
            [*sandbox, "sh", "-c", HOST], env=env, capture_output=True, text=True, timeout=30
        )
        return result.stdout.splitlines(), (tmp_path / "calls").read_text().splitlines()

    return run


def test_guests_shut_down_unseen_by_virt_handler_and_other_qemus_are_left(shut_down):
    said, calls = shut_down("vms_cad vms_train.2")
    assert {"shutdown vms_cad, handler T", "shutdown vms_train.2, handler T"} <= set(calls)
    assert {"vms_cad is off", "vms_train.2 is off"} <= set(said)
    assert said[-2:] == ["exit 0", "of-libvirt runs"]


def test_a_guest_that_does_not_answer_holds_the_host_only_for_the_given_time(shut_down):
    said, calls = shut_down("vms_deaf vms_hung vms_paused vms_cad")
    assert "resume vms_paused, handler T" in calls
    assert {"vms_cad is off", "exit 1"} <= set(said)
    assert "vms_deaf has not shut down in 4 s, so its power is cut" in said


@pytest.mark.parametrize(("guests", "state"), [("vms_cad", "running"), ("", "stopping")])
def test_nothing_is_touched_unless_the_host_goes_with_guests_on_it(shut_down, guests, state):
    untouched = ["exit 0", "handler runs", "launcher runs", "of-libvirt runs"]
    assert shut_down(guests, STATE=state) == (untouched, [])


def test_without_virsh_the_launchers_are_asked_with_virt_handler_awake(shut_down, tmp_path):
    script = tmp_path / "script"
    script.write_text(f'kill() {{ echo "$1 $(cat /proc/$2/comm)"; }}\n{script.read_text()}')
    said, _ = shut_down("vms_cad", NO_VIRSH="yes")
    signals = [line for line in said if line.startswith("-")]
    asked = signals.index("-CONT virt-handler")
    assert set(signals[:asked]) == {"-STOP virt-handler"}
    assert signals[asked + 1] == "-TERM virt-launcher"
    assert "-STOP virt-handler" not in signals[asked:]
