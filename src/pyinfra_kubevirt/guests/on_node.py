"""Which of a cluster's guests and volumes go with a node that is reset."""

from dataclasses import dataclass
from functools import cached_property

from pyinfra_kubevirt.disks.kept import Disk, guest_of_state, path_of
from pyinfra_kubevirt.disks.vm_volumes import volumes_of
from pyinfra_kubevirt.disks.volumes import guest_of_disk, is_complete
from pyinfra_kubevirt.objects import Object, Ref, dig
from pyinfra_kubevirt.objects.cluster import full_name, volume_node
from pyinfra_kubevirt.objects.labels import is_ours


@dataclass(frozen=True, kw_only=True)
class GuestsOnNode:
    node: str
    is_worker: bool
    nodes: list[Object]
    volumes: list[Object]
    claims: list[Object]
    data_volumes: list[Object]
    machines: list[Object]

    @cached_property
    def our_machines(self) -> list[Object]:
        return [
            vm
            for vm in filter(is_ours, self.machines)
            if any(f"{Ref.of(vm).namespace}/{name}" in self._ours for name in volumes_of(vm))
        ]

    @cached_property
    def disks(self) -> list[Disk]:
        """The node's complete disks and TPM states, which a reset keeps.

        Half an import must not come back as a whole disk, nor a folder on the wrong host.
        """
        return [
            Disk.of(volume, claim, self._ours.get(name), self.node)
            for claim in self.claims
            if (volume := self._bound.get(name := full_name(claim)))
            if is_complete(self._ours.get(name)) or name in self._states
            if self._folder_is_here(volume) is not False
        ]

    @property
    def half_made(self) -> list[Object]:
        """Our unfinished DataVolumes on a worker, which a reset deletes.

        The cluster outlives a worker, and they would wait in it for a node that is gone.
        """
        whole = {f"{disk.namespace}/{disk.name}" for disk in self.disks}
        return [each for name, each in self._ours.items() if self.is_worker and name not in whole]

    @property
    def at_stake(self) -> list[Object]:
        """Every volume whose data could go with the node, or with the guests that we delete."""
        # Deleting a VM also deletes any volume that was added to it as a template.
        attached = [
            f"{Ref.of(vm).namespace}/{name}" for vm in self.our_machines for name in volumes_of(vm)
        ]
        doomed = [self._bound.get(name) for name in (*self._ours, *self._states, *attached)]
        return [
            volume
            for volume in self.volumes
            if volume in doomed
            or self.node in pinned_to(volume)
            or not (pinned_to(volume) or self.is_worker)
        ]

    @cached_property
    def _bound(self) -> dict[str, Object | None]:
        by_name = {Ref.of(volume).name: volume for volume in self.volumes}
        return {full_name(c): by_name.get(dig(c, "spec", "volumeName")) for c in self.claims}

    @cached_property
    def _ours(self) -> dict[str, Object]:
        """Our DataVolumes that belong to this node, by `namespace/name`.

        Volumes on shared storage whose node is gone belong to the control plane.
        """
        nodes = {Ref.of(each).name for each in self.nodes}

        def is_here(data_volume: Object) -> bool:
            by_folder = self._folder_is_here(self._bound.get(full_name(data_volume)))
            if by_folder is not None:
                return by_folder
            node = volume_node(data_volume)
            return node == self.node or not (self.is_worker or node in nodes)

        return {full_name(dv): dv for dv in self.data_volumes if is_ours(dv) and is_here(dv)}

    @cached_property
    def _states(self) -> set[str]:
        """The names of our guests' TPM state claims.

        A disk needs its state even if its VM is gone.
        """
        guests = {*map(full_name, self.our_machines), *filter(None, map(guest_of_disk, self._ours))}
        # Someone else's VM may have taken the name of a guest whose disk remains.
        guests -= {full_name(vm) for vm in self.machines if not is_ours(vm)}
        return {
            full_name(claim)
            for claim in self.claims
            if (meta := claim["metadata"])
            if guest_of_state(meta["namespace"], meta.get("labels", {})) in guests
        }

    def _folder_is_here(self, volume: Object | None) -> bool | None:
        """Return whether a volume's folder is on this node; None if it is no folder on a node."""
        if volume and path_of(volume["spec"]) and (nodes := pinned_to(volume)):
            return self.node in nodes
        return None


def pinned_to(volume: Object) -> set[str]:
    terms = dig(volume, "spec", "nodeAffinity", "required", "nodeSelectorTerms", default=[])
    rules = (rule for term in terms for group in term.values() for rule in group)
    return {value for rule in rules for value in rule.get("values", ())}
