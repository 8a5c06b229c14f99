"""A guest's answer file for review, with its secrets masked."""

from collections.abc import Sequence
from pathlib import Path

import click

from pyinfra_kubevirt.guests.windows.answer_file import FROM_ISO, answer_file
from pyinfra_kubevirt.guests.windows.editions import (
    Edition,
    choose_edition,
    read_editions,
    unreadable,
)
from pyinfra_kubevirt.settings.guests import Guest
from pyinfra_kubevirt.settings.unattended import Unattended


def answer_file_for_review(guests: Sequence[Guest], name: str) -> str:
    for guest in guests:
        if guest.name == name and (wanted := guest.unattended):
            edition = _edition(guest, wanted) if guest.is_installed_from_cd else None
            return answer_file(guest, wanted, edition, masked=True)
    names = ", ".join(dict.fromkeys(guest.name for guest in guests if guest.unattended))
    raise click.UsageError(f"no guest named {name} has unattended; these do: {names or 'none'}")


def _edition(guest: Guest, wanted: Unattended) -> Edition:
    """Return the ISO's edition, or a placeholder if the ISO is not on this machine."""
    if guest.image_local_path:
        try:
            with Path(guest.image).expanduser().open("rb") as iso:
                return choose_edition(read_editions(iso, guest.image), wanted, guest.image)
        except OSError as error:
            raise unreadable(guest.image, str(error.strerror)) from None
    is_server = any(word in (wanted.edition or "").lower() for word in ("standard", "datacenter"))
    click.echo(
        f"{guest.image} is not on this machine, so this is the file for a current Windows "
        f"{'Server' if is_server else '11'}. A run reads the edition's number and language there.",
        err=True,
    )
    return Edition(
        index=0,
        id="",
        kind="Server" if is_server else "Client",
        title="",
        build=26100,
        is_x64=True,
        languages=(wanted.language or FROM_ISO,),
    )
