"""Imports each image into a golden volume, from which the guests' disks are copied."""

from pyinfra_kubevirt.addons.cdi import authority
from pyinfra_kubevirt.disks import volumes
from pyinfra_kubevirt.findings import Finding, Severity
from pyinfra_kubevirt.guests.windows.install_state import Install
from pyinfra_kubevirt.objects import Ref
from pyinfra_kubevirt.objects.labels import namespace
from pyinfra_kubevirt.operations.common.converge import CDI, require
from pyinfra_kubevirt.operations.common.ownership import claimable
from pyinfra_kubevirt.operations.disks.golden import plan_imports, run_import
from pyinfra_kubevirt.operations.disks.sources import staleness, stamp_of
from pyinfra_kubevirt.operations.disks.volumes import Holdings, require_own_names
from pyinfra_kubevirt.operations.guests.placement import guests_here
from pyinfra_kubevirt.runtime import Change, Session, Steps, step
from pyinfra_kubevirt.settings.guests import ImageTarget


@step
def golden(session: Session) -> Steps:
    """Import each guest's image once. A rerun neither reads it again nor needs it."""
    if not session.is_planned("cdi-absent"):
        require(session, CDI)
    held = Holdings(session, guests_here(session))
    require_own_names(session, held)
    lacking: list[ImageTarget] = []
    for guest in held.guests:
        # Nothing rebuilds a further disk, so its image is needed only until the disk is made.
        for disk in (each for each in held.missing_disks(guest) if each.image):
            if (volume := held.golden(disk)) is None or staleness(session, disk, volume):
                lacking.append(disk)
        # A larger disk_size grows the disk that exists, and needs no golden volume of that size.
        has_disk = volumes.is_complete(held.volumes.get(held.disk(guest)))
        if (volume := held.golden_of_any_size(guest) if has_disk else held.golden(guest)) is None:
            if held.disks(guest) and guest.image_path and not stamp_of(session, guest):
                problem = f"guest {guest.name} has its disk, but {guest.image} is gone"
                remedy = "Put the image back before you rebuild that disk."
                session.judge([Finding("image-gone", problem, remedy, Severity.WARNING)])
            else:
                lacking.append(guest)
        elif held.install(guest) is Install.OWED and guest.is_installed_from_cd:
            # The edition is read from the file, so the CD must be a copy of that very file.
            lacking += [guest] * bool(staleness(session, guest, volume))
        elif why := staleness(session, guest, volume):
            problem = f"{guest.image} no longer matches {Ref.of(volume)}: it {why}"
            remedy = (
                "Disks are left as they are. Stage 14 imports the image again and rebuilds a "
                "guest's disk, losing what is on it."
            )
            session.judge([Finding("image-changed", problem, remedy, Severity.WARNING)])
    if imports := plan_imports(session, held, lacking):
        surroundings = claimable(session, [namespace(held.namespace), *authority(session.settings)])
        session.plan("golden-image-absent")
        yield Change("\n    and ".join(map(str, imports)))
        for needed in surroundings:
            session.cluster.apply(needed)
        for each in imports:
            run_import(session, each)
