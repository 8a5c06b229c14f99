"""The pure parts of stages 00 and 02."""

import json
import subprocess
import tomllib
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lab import programs
from pyinfra_kubevirt import yamlio
from pyinfra_kubevirt.cluster import containerd, kubeadm, node, packages
from pyinfra_kubevirt.cluster.kubeadm import ClusterFiles, Progress
from pyinfra_kubevirt.findings import Refusal
from pyinfra_kubevirt.host import boot, grub
from pyinfra_kubevirt.host.files import File, diff
from pyinfra_kubevirt.host.record import Record
from pyinfra_kubevirt.host.state import HostState
from pyinfra_kubevirt.settings import Settings
from pyinfra_kubevirt.templates import render

quick = settings(derandomize=True, max_examples=60, deadline=None, database=None)

MENU = """
if [ "${next_entry}" ] ; then
   set default="${next_entry}"
else
   set default="DEFAULT"
fi
function load_video {
  insmod all_video
}
menuentry 'Ubuntu' --class os $menuentry_id_option 'simple-1' {
\tlinux\t/vmlinuz-6.8.0-90-generic root=/dev/sda ro quiet $vt_handoff
\tinitrd\t/microcode.cpio /initrd.img-6.8.0-90-generic
}
submenu 'Advanced options' $menuentry_id_option 'advanced-1' {
\tmenuentry 'Ubuntu, with Linux 6.8.0-90' $menuentry_id_option 'new-1' {
\t\tlinux\t/vmlinuz-6.8.0-90-generic ro
\t}
\tmenuentry 'Ubuntu, with Linux 6.8.0-45' $menuentry_id_option 'old-1' {
\t\tlinux\t/vmlinuz-6.8.0-45-generic ro
\t\tinitrd\t/initrd.img-6.8.0-45-generic
\t}
}
menuentry 'Windows Boot Manager' {
\tchainloader /EFI/Microsoft/Boot/bootmgfw.efi
}
"""
NEW, OLD = "6.8.0-90-generic", "6.8.0-45-generic"


def code_of(call):
    with pytest.raises(Refusal) as refusal:
        call()
    return refusal.value.findings[0].code


@pytest.mark.parametrize(
    ("default", "environment", "release"),
    [
        ("0", "", NEW),
        ("1>1", "", OLD),
        ("Advanced options>Ubuntu, with Linux 6.8.0-45", "", OLD),
        ("${saved_entry}", "saved_entry=advanced-1>old-1", OLD),
        ("${saved_entry}", "", NEW),
        ("0", "saved_entry=1>1\nnext_entry=", NEW),
        ("0", "next_entry=1>1", OLD),
        ("a kernel that was removed", "", NEW),
        ("2", "", None),
    ],
)
def test_the_next_boot_is_the_entry_that_grub_picks(default, environment, release):
    entry = grub.next_boot(MENU.replace("DEFAULT", default), environment)
    assert (entry and entry.release) == release
    assert entry is None or entry.initramfs == f"/boot/initrd.img-{release}"


@quick
@given(st.lists(st.sampled_from(MENU.splitlines()) | st.text("{}'\"\\ linux-", max_size=9)))
def test_no_menu_crashes_the_parser(lines):
    entry = grub.next_boot("\n".join(lines))
    assert entry is None or entry.initramfs.startswith("/boot/")


SWITCHES = {
    "intel_iommu=off": [],
    "iommu=off": [],
    "amd_iommu=off": [],
    "intel_iommu=off,igfx_off": ["intel_iommu=igfx_off"],
    "intel_iommu=sm_on,off": ["intel_iommu=sm_on"],
    "iommu=pt,off,nopt": ["iommu=pt,nopt"],
}
OTHERS = [
    "quiet",
    "iommu=pt",
    "intel_iommu=igfx_off",
    "mitigations=off",
    "x_iommu=off",
    "$(id)",
    "*",
]


@quick
@given(st.lists(st.sampled_from([*SWITCHES, *OTHERS]), max_size=6))
def test_the_grub_drop_in_removes_the_off_switches_and_nothing_else(options):
    drop_in = render("grub.cfg", options=["intel_iommu=on"]).text
    script = f'GRUB_CMDLINE_LINUX="$1"\n{drop_in}\nprintf %s "$GRUB_CMDLINE_LINUX"'
    result = subprocess.check_output(["sh", "-ec", script, "sh", " ".join(options)], text=True)
    kept = [word for option in options for word in SWITCHES.get(option, [option])]
    assert result.split() == [*kept, "intel_iommu=on"]
    assert grub.turning_iommu_off(options) == [option for option in options if option in SWITCHES]


@pytest.mark.parametrize(
    ("table", "options", "expected"),
    [
        ("DMAR", "", False),
        ("DMAR", "intel_iommu=on", True),
        ("IVRS", "", True),
        ("IVRS", "amd_iommu=off", False),
    ],
)
def test_only_intel_must_be_asked_for_its_iommu(table, options, expected):
    assert (
        boot.boots_with_iommu(HostState(iommu_tables=(table,)), tuple(options.split())) is expected
    )


def test_a_rebuild_needs_the_tools_the_image_and_room():
    entry = grub.BootEntry(NEW, (), f"/boot/initrd.img-{NEW}")
    images = {entry.initramfs: boot.Image(100, 0, "")}
    roomy = boot.BootState(has_initramfs_tools=True, images=images, free_bytes=130)
    for changes, codes in [
        ({}, []),
        ({"free_bytes": 110}, ["boot-full"]),
        ({"images": {}}, ["initramfs-unsupported"]),
        ({"has_initramfs_tools": False}, ["initramfs-unsupported"]),
        ({"has_initramfs_tools": False, "uses_dracut": True}, []),
    ]:
        assert [
            each.code for each in boot.cannot_rebuild(replace(roomy, **changes), entry)
        ] == codes


def test_only_volumes_without_a_key_ask_for_a_passphrase():
    crypttab = ["a UUID=1", "b UUID=2 none luks", "c UUID=3 /etc/key luks", "d UUID=4 - nofail"]
    assert boot.asking_for_a_passphrase(crypttab) == ["a", "b"]


FSTAB = {
    "/swap.img none swap sw 0 0": True,
    "  UUID=1\tnone\tswap": True,
    "#/old none swap sw 0 0": False,
    "LABEL=swap /swap ext4 defaults 0 2": False,
    "/dev/sdb /x swapfs defaults": False,
    "": False,
}


@quick
@given(st.lists(st.sampled_from(list(FSTAB))))
def test_only_swap_lines_are_commented_out_and_only_once(lines):
    edited = node.without_swap("\n".join(lines))
    assert edited == "\n".join(node.SWAP_MARK * FSTAB[line] + line for line in lines)
    assert node.without_swap(edited) == edited


def test_a_diff_masks_secrets_and_shows_a_mode():
    new = 'password = "s3cret"\nurl = "https://me:s3cret@example.com"\n'
    new += "- token: abcdef.0123456789abcdef\n"
    shown = diff("/f", File(b"a\n"), File.of(new, 0o600))
    assert "s3cret" not in shown and "abcdef" not in shown
    assert "-a" in shown and "example.com" in shown and "0644 -> 0600" in shown


def test_the_record_keeps_the_first_origin_and_keys_that_it_does_not_know():
    record = Record.parse('{"format": 1, "later": [1]}')
    record.note_file("/new", exists=False, sha256="a")
    record.note_file("/new", exists=True, sha256="b")
    saved = json.loads(record.dump())
    assert saved["files"]["/new"] == {"origin": "created", "original": None, "sha256": "b"}
    assert saved["later"] == [1]
    assert Record.parse(None).files == {}


@pytest.mark.parametrize("text", ["", "[]", "{}", b"\xff", '{"format": 1, "files": {"/f": 1}}'])
def test_a_damaged_record_is_refused(text):
    assert code_of(lambda: Record.parse(text)) == "record-unreadable"


@pytest.mark.parametrize(
    ("version", "release", "expected"),
    [
        ("1.35.1-1.1", "v1.35.1", True),
        ("1.35.10-1.1", "v1.35.1", False),
        ("1.36.0~rc.1-1.1", "v1.36.0-rc.1", True),
        ("1.36.0~rc.1-1.1", "v1.36.0", False),
    ],
)
def test_package_versions_match_a_release_exactly(version, release, expected):
    assert packages.is_release(version, release) is expected


RUNTIME, CRI = "io.containerd.cri.v1.runtime", "io.containerd.grpc.v1.cri"


@pytest.mark.parametrize(
    ("existing", "plugin", "cni"),
    [
        ("", CRI, {"bin_dir": "/opt/cni/bin"}),
        ('disabled_plugins = ["cri"]', CRI, {"bin_dir": "/opt/cni/bin"}),
        (
            f'version = 2\n[plugins."{CRI}".cni]\nbin_dir = "/usr/lib/cni"',
            CRI,
            {"bin_dir": "/opt/cni/bin"},
        ),
        (
            f'version = 3\n[plugins."{RUNTIME}".cni]\nbin_dirs = ["/x"]',
            RUNTIME,
            {"bin_dirs": ["/opt/cni/bin", "/x"]},
        ),
        (
            f'version = 3\n[plugins."{RUNTIME}".cni]\nbin_dir = "/y"\nbin_dirs = ["/opt/cni/bin"]',
            RUNTIME,
            {"bin_dir": "", "bin_dirs": ["/opt/cni/bin", "/y"]},
        ),
    ],
)
def test_containerd_gets_our_keys_in_the_files_own_format(existing, plugin, cni):
    file = containerd.configuration(File.of(existing), Settings())
    config = tomllib.loads(file.text)
    assert config["plugins"][plugin]["cni"] == cni
    assert config["plugins"][plugin]["device_ownership_from_security_context"] is True
    assert containerd.uses_systemd_cgroups(file.text) and not config.get("disabled_plugins")
    commented = File.of(f"{file.text}# the user's note\n")
    assert containerd.configuration(commented, Settings()) == commented


@pytest.mark.parametrize(
    "existing",
    [
        "[",
        "[plugins.cri]",
        'version = "2"',
        "version = 2\nplugins = 1",
        f'version = 2\n[plugins."{CRI}".registry.mirrors.x]',
    ],
)
def test_a_containerd_file_that_cannot_be_extended_is_refused(existing):
    mirrored = Settings(registry_mirror="https://mirror.example")
    assert (
        code_of(lambda: containerd.configuration(File.of(existing), mirrored))
        == "containerd-config-unusable"
    )


def test_a_mirror_in_a_list_of_folders_is_pulled_from_without_the_transfer_service():
    images, folders = "io.containerd.cri.v1.images", "/etc/containerd/certs.d:/etc/docker/certs.d"
    theirs = File.of(f'version = 3\n[plugins."{images}".registry]\nconfig_path = "{folders}"')
    file = containerd.configuration(theirs, Settings(registry_mirror="https://mirror.example"))
    assert tomllib.loads(file.text)["plugins"][images]["use_local_image_pull"] is True


def test_the_real_kubeadm_accepts_our_configuration_and_names_our_pause_image(tmp_path):
    ours = Settings(
        kubernetes_version=programs.KUBERNETES_VERSION,
        node_address="192.0.2.7",
        kubeadm_overrides={"ClusterConfiguration": {"networking": {"dnsDomain": "x.example"}}},
    )
    documents = kubeadm.documents(ours, "1234")
    assert documents["ClusterConfiguration"]["networking"]["podSubnet"] == "10.244.0.0/16"
    (config := tmp_path / "kubeadm.yaml").write_text(yamlio.dump_all(documents.values()))
    command = [programs.ensure() / "kubeadm", "config"]
    subprocess.run([*command, "validate", "--config", config], check=True)
    images = subprocess.check_output([*command, "images", "list", "--config", config], text=True)
    assert containerd.pause_image(ours) in images.split()


WHOLE = frozenset(kubeadm.TRACES)


@pytest.mark.parametrize(
    ("cluster", "progress", "codes"),
    [
        (ClusterFiles(networks=("87-podman.conflist",)), Progress.ABSENT, []),
        (ClusterFiles(frozenset({kubeadm.CA_KEY})), Progress.HALF_INITIALISED, []),
        (ClusterFiles(WHOLE), Progress.HALF_INITIALISED, []),
        (
            ClusterFiles(WHOLE, {"name": "gpu1"}, True, ("10-calico.conflist",)),
            Progress.INITIALISED,
            [],
        ),
        (ClusterFiles(WHOLE, {"name": "other"}, True), Progress.INITIALISED, ["cluster-different"]),
        (
            ClusterFiles(WHOLE, {}, True, ("05-cilium.conflist",)),
            Progress.INITIALISED,
            ["cluster-different"],
        ),
        (
            ClusterFiles(frozenset({kubeadm.ETCD_DATA})),
            Progress.HALF_INITIALISED,
            ["cluster-different"],
        ),
    ],
)
def test_clusters_are_told_apart(cluster, progress, codes):
    wanted = kubeadm.documents(Settings(), "gpu1")
    assert cluster.progress is progress
    assert [finding.code for finding in kubeadm.conflicts(cluster, wanted)] == codes


def test_resuming_somebody_elses_init_keeps_their_static_pods():
    assert "control-plane" in kubeadm.phases_to_skip_on_resume(ClusterFiles(WHOLE), is_ours=False)
    assert kubeadm.phases_to_skip_on_resume(ClusterFiles(WHOLE), is_ours=True) == ["preflight"]
