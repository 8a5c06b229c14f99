"""Writes an ISO as Microsoft lays it out: UDF, with a real WIM that has several editions."""

import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from lab.guest.tools import run

PACKAGE_OF = {"genisoimage": "genisoimage", "wimlib-imagex": "wimtools"}


@dataclass(frozen=True)
class Image:
    id: str
    title: str
    kind: str = "Client"
    build: int = 26100
    language: str = "en-US"
    architecture: int = 9


WINDOWS_11 = (
    Image("Core", "Windows 11 Home"),
    Image("Education", "Windows 11 Education"),
    Image("Professional", "Windows 11 Pro"),
    Image("ProfessionalN", "Windows 11 Pro N"),
)


def write_iso(
    iso: Path,
    images: Sequence[Image] = WINDOWS_11,
    *,
    boot: Path | None = None,
    efi_image: Path | None = None,
    payload: str = "install.wim",
) -> Path:
    """`boot` is a folder that each edition gets, and `efi_image` is what the firmware boots."""
    tree, content = iso.with_suffix(".tree"), iso.with_suffix(".content")
    (tree / "sources").mkdir(parents=True)
    content.mkdir()
    if boot:
        shutil.copytree(boot, content / "boot")
    for image in images:
        (content / "edition").write_text(f"{image.id}\n")
        properties = {
            "DISPLAYNAME": image.title,
            "WINDOWS/ARCH": image.architecture,
            "WINDOWS/EDITIONID": image.id,
            "WINDOWS/INSTALLATIONTYPE": image.kind,
            "WINDOWS/LANGUAGES/LANGUAGE": image.language,
            "WINDOWS/LANGUAGES/DEFAULT": image.language,
            "WINDOWS/VERSION/BUILD": image.build,
        }
        run(
            *("wimlib-imagex", "append", content, tree / "sources" / payload, image.title),
            *("--create", "--solid" if payload.endswith(".esd") else "--compress=none"),
            *(f"--image-property={key}={value}" for key, value in properties.items()),
        )
    booting = []
    if efi_image:
        booting = ["-e", "efi/microsoft/boot/efisys.bin", "-no-emul-boot"]
        (tree / booting[1]).parent.mkdir(parents=True)
        shutil.copyfile(efi_image, tree / booting[1])
    run("genisoimage", "-quiet", "-udf", "-V", "CCCOMA_X64FRE", *booting, "-o", iso, tree)
    shutil.rmtree(tree)
    shutil.rmtree(content)
    return iso
