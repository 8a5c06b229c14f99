"""The editions on a Windows ISO, and the choice of one."""

import re
import struct
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import BinaryIO
from xml.etree import ElementTree

from pyinfra_kubevirt.findings import Refusal
from pyinfra_kubevirt.settings.unattended import Unattended

_PAYLOADS = ("install.wim", "install.esd", "install.swm")
# In a WIM's header: its magic, and the size and offset of the XML that describes its images.
_WIM_HEADER = struct.Struct("<8s64x7sxQ")
_MOST_XML_BYTES = 4 << 20
_X64 = "9"
_WINDOWS_10, _SERVER_2022, _WINDOWS_11, _SERVER_2025 = 10240, 20348, 22000, 26100


@dataclass(frozen=True, kw_only=True)
class Edition:
    index: int
    id: str
    """Microsoft's EDITIONID, such as Professional or ServerStandardEval."""
    kind: str
    """Client, Server or Server Core."""
    title: str
    build: int
    is_x64: bool
    languages: tuple[str, ...]
    """The default language comes first."""

    @property
    def name(self) -> str:
        """The short name for the settings, such as Pro N or Standard Core."""
        short = re.sub("^Core", "Home", self.id).replace("Professional", "Pro")
        words = re.findall("IoT|[A-Z][a-z0-9]*", short.removeprefix("Server").replace("Eval", ""))
        return " ".join([*words, *["Core"] * (self.kind == "Server Core")])

    @property
    def is_server(self) -> bool:
        return self.kind.startswith("Server")

    @property
    def is_home(self) -> bool:
        return self.id.startswith("Core")

    @property
    def is_evaluation(self) -> bool:
        return "Eval" in self.id

    @property
    def is_windows_11(self) -> bool:
        return not self.is_server and self.build >= _WINDOWS_11

    @property
    def virtio_folder(self) -> str:
        if self.is_server:
            return "2k25" if self.build >= _SERVER_2025 else "2k22"
        return "w11" if self.is_windows_11 else "w10"


def read_editions(iso: BinaryIO, location: str) -> list[Edition]:
    """Return the editions in an ISO's UDF tree. Only tables and one short XML text are read."""
    # Only an install needs it, and every run would pay for the import.
    from pycdlib.pycdlib import PyCdlib
    from pycdlib.pycdlibexception import PyCdlibException

    disc = PyCdlib()
    try:
        disc.open_fp(iso)
        if not disc.has_udf():
            raise ValueError("it has no UDF filesystem")
        paths = (
            f"{folder}/{name}"
            for folder, _, names in disc.walk(udf_path="/")
            for name in names
            if folder.lower() == "/sources" and name.lower() in _PAYLOADS
        )
        if (path := next(paths, None)) is None:
            raise ValueError("it has no sources/install.wim or install.esd")
        with disc.open_file_from_iso(udf_path=path) as wim:
            magic, size_bytes, offset = _WIM_HEADER.unpack(wim.read(_WIM_HEADER.size))
            size = int.from_bytes(size_bytes, "little")
            if magic != b"MSWIM\0\0\0" or not 0 < size <= _MOST_XML_BYTES:
                raise ValueError(f"{path} is not a sound WIM")
            wim.seek(offset)
            return parse_editions(wim.read(size))
    except (PyCdlibException, ValueError, LookupError, struct.error) as error:
        raise unreadable(location, str(error)) from None


def unreadable(location: str, why: str) -> Refusal:
    return Refusal.of(
        "iso-unreadable",
        f"the editions of Windows cannot be read from {location}: {why}",
        "Use Microsoft's x64 ISO as it was downloaded, and keep it until the install has ended.",
    )


def parse_editions(description: bytes) -> list[Edition]:
    """Parse a WIM's XML, or raise ValueError. Images that are not a whole Windows are left out."""
    try:
        root = ElementTree.fromstring(description.decode("utf-16"))
    except ElementTree.ParseError as error:
        raise ValueError(f"the list of its images is damaged: {error}") from None
    editions = []
    for image in root.iterfind("IMAGE"):
        kind = image.findtext("WINDOWS/INSTALLATIONTYPE", "")
        tags = [f"WINDOWS/LANGUAGES/{tag}" for tag in ("DEFAULT", "LANGUAGE")]
        languages = [each.text for tag in tags for each in image.iterfind(tag) if each.text]
        if kind in ("Client", "Server", "Server Core") and languages:
            edition = Edition(
                index=int(image.get("INDEX", "")),
                id=image.findtext("WINDOWS/EDITIONID", ""),
                kind=kind,
                title=image.findtext("DISPLAYNAME") or image.findtext("NAME", ""),
                build=int(image.findtext("WINDOWS/VERSION/BUILD", "")),
                is_x64=image.findtext("WINDOWS/ARCH") == _X64,
                languages=tuple(dict.fromkeys(languages)),
            )
            editions.append(edition)
    if not editions:
        raise ValueError("none of its images is a Windows that can be installed")
    return editions


def choose_edition(editions: Sequence[Edition], wanted: Unattended, location: str) -> Edition:
    """Return the edition that the settings name, with their language first. Refuse any other."""
    edition = _named(editions, wanted.edition, location)
    if edition.is_home:
        others = [each.name for each in editions if not each.is_home]
        raise Refusal.of(
            "edition-without-rdp",
            f"{edition.title} has no RDP server",
            f"Set edition to one of: {', '.join(others)}." if others else "Use another ISO.",
        )
    if not edition.is_x64 or edition.build < (_SERVER_2022 if edition.is_server else _WINDOWS_10):
        raise Refusal.of(
            "edition-unsupported",
            f"{location} holds {edition.title}, build {edition.build}"
            + ", which is not for x64" * (not edition.is_x64),
            "Use an x64 ISO of Windows 10 or 11, or of Server 2022 or 2025.",
        )
    if wanted.language is None:
        return edition
    if same := [each for each in edition.languages if each.lower() == wanted.language.lower()]:
        return replace(edition, languages=tuple(same))
    raise Refusal.of(
        "language-absent",
        f"{location} has {edition.title} in {', '.join(edition.languages)}, and not in "
        + wanted.language,
        "Use an ISO in that language. To change only the layout of the keys, set keyboard.",
    )


def _named(editions: Sequence[Edition], typed: str | None, location: str) -> Edition:
    if typed is None:
        candidates = [each for each in editions if not each.is_home] or editions[:1]
    else:
        by_name = [each for each in editions if _plain(each.name) == _plain(typed)]
        candidates = by_name or [each for each in editions if _plain(typed) in _other_names(each)]
    if len(candidates) == 1:
        return candidates[0]
    problem = f"has no one edition named {typed}" if typed else "has several editions"
    listed = "".join(
        f"\n{each.name}: {each.title}" + " (no RDP server)" * each.is_home for each in editions
    )
    raise Refusal.of(
        "edition-unknown", f"{location} {problem}. It has:{listed}", "Set edition to one of these."
    )


def _other_names(edition: Edition) -> set[str]:
    without_family = re.sub(r"^Windows (Server )?\d+", "", edition.title)
    return {_plain(name) for name in (edition.id, edition.title, without_family)}


def _plain(name: str) -> str:
    return re.sub(r"\W", "", name.casefold())
