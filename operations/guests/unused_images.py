"""Lists the golden volumes, and deletes those that nothing uses."""

from collections.abc import Sequence

from pyinfra_kubevirt.disks import volumes
from pyinfra_kubevirt.findings import Finding, Refusal
from pyinfra_kubevirt.guests.golden_users import golden_users
from pyinfra_kubevirt.objects import Object, Ref
from pyinfra_kubevirt.objects.labels import CDI_API, KUBEVIRT_API
from pyinfra_kubevirt.operations.disks.kept import listing
from pyinfra_kubevirt.operations.disks.volumes import discard
from pyinfra_kubevirt.redaction import without_url_secrets
from pyinfra_kubevirt.runtime import Change, Session, Steps

_LIST = "Name only volumes that `pyinfra-kubevirt guest images inventory.py` shows as unused."


def golden_volumes(session: Session) -> list[Object]:
    """Describe each golden volume, with what uses it."""
    client, namespace = session.cluster, session.settings.vm_namespace
    found = client.list(CDI_API, "DataVolume")
    # Bad settings on any host refuse here, since that host's guests may need a volume.
    guests = [
        guest
        for host in session.roster.hosts
        if (settings := Session.of(host).settings).vm_namespace == namespace
        for guest in settings.declared_guests
    ]
    machines = client.list(KUBEVIRT_API, "VirtualMachine", namespace)
    by_name = {Ref.of(each).name: each for each in found if Ref.of(each).namespace == namespace}
    return [
        {
            "name": name,
            "image": without_url_secrets(volumes.note(by_name[name], volumes.SOURCE)),
            "size": volumes.size_of(by_name[name]),
            "used_by": users,
        }
        for name, users in golden_users(namespace, found, machines, guests).items()
    ]


def delete_golden_volumes(session: Session, names: Sequence[str]) -> Steps:
    known = {each["name"]: each for each in golden_volumes(session)}
    namespace, faults = session.settings.vm_namespace, []
    for name in names:
        if name not in known:
            if session.cluster.get(volumes.volume_ref(namespace, name)):
                problem = f"{name} is not one of this library's golden volumes"
                faults.append(Finding("image-in-use", problem, _LIST))
            else:
                session.log(f"There is no volume {name}")
        elif users := known[name]["used_by"]:
            faults.append(Finding("image-in-use", f"{name} is used by {', '.join(users)}", _LIST))
    if faults:
        raise Refusal(*faults)
    if doomed := [known[name] for name in dict.fromkeys(names) if name in known]:
        described = (f"{each['name']} ({each['size']}), of {each['image']}" for each in doomed)
        yield Change(f"DELETE these golden volumes:{listing(described)}")
        for each in doomed:
            discard(session, volumes.volume_ref(namespace, each["name"]))
