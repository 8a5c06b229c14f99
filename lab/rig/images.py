"""Small disk images whose partition tables are real."""

import struct
import subprocess
import tempfile
import uuid
import zlib
from pathlib import Path

SECTOR = 512
EFI_SYSTEM = uuid.UUID("c12a7328-f81f-11d2-ba4b-00a0c93ec93b")
BASIC_DATA = uuid.UUID("ebd0a0a2-b9e5-4433-87c0-68b6b72699c7")


def _mbr(code: bytes, flag: int, kind: int, first: int, count: int) -> bytes:
    entry = struct.pack("<B3xB3xII", flag, kind, first, min(count, 2**32 - 1))
    return code.ljust(446, b"\0") + entry.ljust(64, b"\0") + b"\x55\xaa"


def _gpt(sectors: int) -> dict[int, bytes]:
    """The contents of a disk with an EFI system partition, by first sector."""
    last, disk = sectors - 1, uuid.uuid4().bytes_le
    table = b"".join(
        struct.pack("<16s16sQQ80x", kind.bytes_le, uuid.uuid4().bytes_le, first, end)
        for kind, first, end in ((EFI_SYSTEM, 2048, 4095), (BASIC_DATA, 4096, last - 33))
    ).ljust(128 * 128, b"\0")

    def header(here: int, other: int, table_at: int) -> bytes:
        start = b"EFI PART" + struct.pack("<II", 0x10000, 92)
        rest = struct.pack("<4xQQQQ16sQII", here, other, 34, last - 33, disk, table_at, 128, 128)
        rest += struct.pack("<I", zlib.crc32(table))
        return start + struct.pack("<I", zlib.crc32(start + bytes(4) + rest)) + rest

    primary = {0: _mbr(b"", 0, 0xEE, 1, last), 1: header(1, last, 2), 2: table}
    return primary | {last - 32: table, last: header(last, 1, last - 32)}


def make_qcow2(path: Path, firmware: str = "efi", size_mib: int = 64) -> Path:
    """Write an image that looks bootable to EFI or to BIOS. No two have the same contents."""
    sectors = size_mib * 2**20 // SECTOR
    halt = b"\xfa\xf4\xeb\xfd"
    contents = {"efi": _gpt(sectors), "bios": {0: _mbr(halt, 0x80, 0x07, 2048, sectors - 2048)}}
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(buffering=0) as raw:
        raw.truncate(sectors * SECTOR)
        for sector, data in {**contents[firmware], 4096: uuid.uuid4().bytes * 4096}.items():
            raw.seek(sector * SECTOR)
            raw.write(data)
        subprocess.run(
            ["qemu-img", "convert", "-f", "raw", "-O", "qcow2", raw.name, path], check=True
        )
    return path
