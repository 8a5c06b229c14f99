"""GRUB's menu as a list of kernels, and the files that hold one and try another."""

import random
import re
import subprocess
from dataclasses import replace

import pytest

from pyinfra_kubevirt.host import grub, kernels
from pyinfra_kubevirt.host.kernels import Menu
from pyinfra_kubevirt.templates import render

CMDLINE = ("BOOT_IMAGE=/vmlinuz-6.8.0-50-generic", "ro")
NEW, OLD = "6.8.0-100-generic", "6.8.0-50-generic"


def entry(name, release, indent=""):
    lines = [
        f"menuentry 'Linux {release}' --class os $menuentry_id_option '{name}-ab-12' {{",
        "\tif [ x$grub_platform = xxen ]; then insmod xzio; fi",
        f"\tlinux\t/vmlinuz-{release} root=UUID=ab-12 ro quiet",
        f"\tinitrd\t/intel-ucode.img /initrd.img-{release}",
        "}",
    ]
    return "".join(f"{indent}{line}\n" for line in lines)


def menu(releases=(NEW, OLD), default="0", has_submenu=True):
    config = f'set default="${{next_entry}}"\nsave_env next_entry\nset default="{default}"\n'
    if has_submenu:
        config += entry("gnulinux-simple", releases[0])
        config += "submenu 'More' $menuentry_id_option 'gnulinux-advanced-ab-12' {\n"
    for release in releases:
        for kind in ("advanced", "recovery"):
            config += entry(f"gnulinux-{release}-{kind}", release, "\t" * has_submenu)
    config += "}\n" * has_submenu + entry("osprober-gnulinux-9.9-advanced", "9.9")
    return Menu(config, filesystem="ext2")


def test_each_kernel_is_found_and_its_path_selects_it():
    chance = random.Random(17)
    for _ in range(100):
        flavours = ("-generic", "+deb13-amd64", "~rc1", "-1-rt")
        releases = [f"6.{n}.0{chance.choice(flavours)}" for n in range(chance.randint(1, 5), 0, -1)]
        has_submenu = chance.random() < 0.5
        found = menu(releases, has_submenu=has_submenu).kernels
        assert [each.release for each in found] == releases
        for each in found:
            assert menu(releases, each.path, has_submenu).default == each.release
            assert kernels.pinned(render("kernel-pin.cfg", kernel=each).text) == each.release


def test_a_menu_that_is_cut_anywhere_gives_only_whole_entries():
    config = menu().config
    for end in range(0, len(config), 7):
        assert all("initrd" in each.commands for each in Menu(config[:end]).kernels)


def test_the_trial_boots_the_new_kernel_once_and_leaves_the_default():
    new, old = menu().kernels
    script = render("kernel-trial-entry", kernel=new, id=kernels.TRIAL_ID).text
    added = subprocess.run(["sh", "-ec", script], capture_output=True, text=True).stdout
    armed = Menu(menu(default=old.path).config + added, f"next_entry={kernels.TRIAL_ID}")
    trial = grub.next_boot(armed.config, armed.environment)
    assert (trial.release, trial.initramfs) == (NEW, f"/boot/initrd.img-{NEW}")
    assert {"panic=30", *new.entry.options} < set(trial.options)
    assert armed.offers_trial and armed.is_trial_next
    assert armed.default == OLD and armed.kernels == [new, old]


@pytest.mark.parametrize(
    ("changes", "cmdline", "problem"),
    [
        ({"layers": ("lvm",)}, CMDLINE, "through lvm"),
        ({"layers": ("diskfilter", "mdraid1x")}, CMDLINE, "through diskfilter"),
        ({"filesystem": "btrfs"}, CMDLINE, "on btrfs"),
        ({"filesystem": ""}, CMDLINE, "grub-probe does not know"),
        ({"config": ""}, CMDLINE, "GRUB did not boot"),
        ({}, ("ro",), "GRUB did not boot"),
        ({"config": entry("mine", OLD)}, CMDLINE, "not a menu as update-grub makes it"),
        ({"config": menu().config + "  set timeout=-1\n"}, CMDLINE, "wait for a key"),
        ({"config": menu().config + 'set superusers="root"\n'}, CMDLINE, "ask for a password"),
    ],
)
def test_a_grub_that_cannot_go_back_is_refused(changes, cmdline, problem):
    assert not any(kernels.cannot_try_once(menu(), CMDLINE))
    [finding] = kernels.cannot_try_once(replace(menu(), **changes), cmdline)
    assert problem in finding.problem and not finding.is_waivable


def test_apt_spares_the_packages_of_one_kernel():
    spared = re.compile(kernels.package_pattern("6.12.5+deb13-amd64"))
    assert spared.match("linux-image-6.12.5+deb13-amd64")
    assert spared.match("linux-image-6.12.5+deb13-amd64-unsigned")
    assert not spared.match("linux-image-6.12.57+deb13-amd64")
