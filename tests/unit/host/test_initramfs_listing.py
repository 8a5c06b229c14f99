"""The binding is read from either tool's listing of an image, by the real script."""

import random
import subprocess

import pytest

from pyinfra_kubevirt.facts.boot import InitramfsBinding
from pyinfra_kubevirt.host.paths import INITRAMFS_WITNESS

LONG = "-rw-r--r--   1 root     root            0 Jan  2 03:04 "
STYLES = {
    "initramfs-tools": ("lsinitramfs", "init", ""),
    "dracut": ("lsinitrd", f"{LONG}init -> usr/lib/systemd/systemd", LONG),
    "dracut with squashfs": ("lsinitrd", f"{LONG}init", f"{LONG}squashfs-root/"),
}


def binding(folder, lister, lines, status=0):
    (folder / "an image").write_text("\n".join(lines) + "\n")
    for name in ("lsinitramfs", "lsinitrd"):
        body = f'cat "$1"; exit {status}' if name == lister else "exit 127"
        (folder / name).write_text(f"#!/bin/sh\n{body}\n")
        (folder / name).chmod(0o755)
    fact = InitramfsBinding()
    command = ["sh", "-c", fact.command(str(folder / "an image"))]
    done = subprocess.run(command, env={"PATH": f"{folder}:/usr/bin:/bin"}, capture_output=True)
    return fact.process(done.stdout.decode().splitlines())


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("seed", range(3))
def test_only_the_witness_in_a_whole_image_counts(tmp_path, style, seed):
    lister, init, before = STYLES[style]
    chance = random.Random(seed)
    digest = chance.randbytes(32).hex()
    decoys = [INITRAMFS_WITNESS, f"etc/{INITRAMFS_WITNESS}/0", "usr/sbin/init", "sbin/a -> init"]
    others = [before + name for name in decoys]
    whole = [*others, init, f"{before}{INITRAMFS_WITNESS}/{digest}"]
    chance.shuffle(whole)
    assert binding(tmp_path, lister, whole) == digest
    assert binding(tmp_path, lister, [*others, init]) == ""
    assert binding(tmp_path, lister, [line for line in whole if line != init]) == "unreadable"
    assert binding(tmp_path, lister, whole, status=2) == "unreadable"
