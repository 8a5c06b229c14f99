"""What the doctor can and cannot tell of the next boot, from files that others wrote."""

import pytest

from tests.rig.machines import GPU, RULE, Machine

OURS, OTHER = "ids=10de:2204,10de:1aef", "ids=144d:a808"
CONF = "/etc/modprobe.d/vfio.conf"
LOST, UNSEEN = {"binding-not-persistent": "warning"}, {"persistence-unseen": "unchecked"}


@pytest.fixture
def machine(tmp_path):
    machine = Machine(tmp_path)
    machine.path(RULE).unlink()
    machine.write("/etc/modules", "vfio-pci")
    return machine


# Each pair is in the order in which the kernel gets the two lists.
PLACES = {
    "two lines": lambda a, b: {CONF: f"options vfio-pci {a}\noptions vfio_pci {b}"},
    "one line": lambda a, b: {CONF: f"options vfio-pci {a} disable_vga=1 {b}"},
    "two files": lambda a, b: {
        "/etc/modprobe.d/10-gpu.conf": f"options vfio-pci {a}",
        CONF: f"options vfio-pci {b}",
    },
    "a file and the command line": lambda a, b: {
        CONF: f"options vfio-pci {a}",
        "/proc/cmdline": f"ro vfio-pci.{b}",
    },
    "the command line twice": lambda a, b: {"/proc/cmdline": f"vfio-pci.{a} vfio_pci.{b}"},
}


@pytest.mark.parametrize("place", PLACES)
def test_only_the_last_list_of_ids_counts(machine, place):
    for path, text in PLACES[place](OTHER, OURS).items():
        machine.write(path, text)
    assert machine.verdict() == {}
    for path, text in PLACES[place](OURS, OTHER).items():
        machine.write(path, text)
    assert machine.verdict() == LOST
    assert "only the last counts" in machine.problem("binding-not-persistent")


@pytest.mark.parametrize(
    ("path", "text", "verdict"),
    [
        (CONF, "install vfio-pci /sbin/pick-cards.sh", UNSEEN),
        (CONF, "install vfio_pci /opt/pick; /sbin/modprobe -i vfio-pci", UNSEEN),
        (CONF, f"options vfio-pci \\\n  {OURS}", UNSEEN),
        (RULE, 'ATTR{boot_vga}=="0", ATTR{driver_override}="vfio-pci"', UNSEEN),
        (RULE, 'SUBSYSTEM=="vfio", GROUP="kvm" # for vfio-pci', LOST),
        (CONF, "install vfio-pci /sbin/modprobe -i vfio-pci", LOST),
        (CONF, "install cramfs /usr/bin/logger no", LOST),
        (CONF, "# install vfio-pci /sbin/pick-cards.sh", LOST),
        (CONF, "options vfio-pci ids=10de:ffffffff", {}),
    ],
)
def test_no_loss_is_asserted_where_a_script_may_bind(machine, path, text, verdict):
    machine.write(path, text)
    assert machine.verdict() == verdict


def test_a_script_that_runs_at_boot_and_finds_its_own_cards(machine):
    script = machine.write(
        "/etc/initramfs-tools/scripts/init-top/cards", 'echo vfio-pci >"$each/driver_override"'
    )
    assert machine.verdict() == LOST
    script.chmod(0o755)
    assert machine.verdict() == UNSEEN
    assert GPU in machine.problem("persistence-unseen")


@pytest.mark.parametrize("script", ["/opt/vfio-bind.sh", "/root/bin/bind-vfio"])
def test_a_script_that_is_started_from_another_folder(machine, script):
    unit = f"[Service]\nExecStart={script}\n"
    machine.write("/etc/systemd/system/multi-user.target.wants/cards.service", unit)
    assert machine.verdict() == UNSEEN


def use_dracut(machine, updater='dracut --force "$image"'):
    for name, text in (("dracut", ""), ("update-initramfs", updater)):
        machine.write(f"/opt/{name}", text).chmod(0o755)


@pytest.mark.parametrize(
    ("path", "text", "with_initramfs_tools", "with_dracut"),
    [
        ("/etc/initramfs-tools/modules", "vfio-pci", True, False),
        ("/etc/dracut.conf.d/vfio.conf", 'force_drivers+=" vfio vfio_pci "', False, True),
        ("/etc/dracut.conf", 'kernel_cmdline+=" rd.driver.pre=vfio-pci "', False, True),
        ("/etc/dracut.conf.d/vfio.conf", 'add_drivers+=" vfio_pci "', False, False),
    ],
)
def test_only_the_tool_in_use_loads_vfio(machine, path, text, with_initramfs_tools, with_dracut):
    machine.path("/etc/modules").unlink()
    machine.write(CONF, f"options vfio-pci {OURS}")
    machine.write(path, text)
    # dracut is installed, and initramfs-tools still builds the images.
    use_dracut(machine, updater="mkinitramfs")
    machine.write("/etc/kernel/postinst.d/dracut", "dracut")
    assert machine.verdict() == ({} if with_initramfs_tools else UNSEEN)
    use_dracut(machine)
    assert machine.verdict() == ({} if with_dracut else UNSEEN)
