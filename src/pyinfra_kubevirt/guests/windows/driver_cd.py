"""The CD that brings a GPU driver's installer into a guest."""

from io import BytesIO

BLOCK = 2048
MOST_BYTES = (1 << 32) - BLOCK
_FILE = "/GPUSETUP.EXE;1"


class _Start(BytesIO):
    """Keeps a CD's tables, and drops whatever is written after them."""

    def write(self, data: bytes, /) -> int:  # type: ignore[override]
        if self.tell() < 1 << 20:
            return super().write(data)
        self.seek(len(data), 1)
        return len(data)


def cd_head(size: int) -> bytes:
    """Return what comes before the one file of a CD. The host adds the file, which it has."""
    from pycdlib.pycdlib import PyCdlib

    disc, start = PyCdlib(), _Start()
    disc.new(vol_ident="GPUDRIVER")
    with open("/dev/zero", "rb") as zeros:
        disc.add_fp(zeros, size, _FILE)
        disc.write_fp(start, blocksize=1 << 20)
    return start.getvalue()[: disc.get_record(iso_path=_FILE).extent_location() * BLOCK]
