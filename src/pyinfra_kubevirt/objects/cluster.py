"""What the cluster showed at one moment. Checks read it; `remote.survey` fills it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from pyinfra_kubevirt.objects import Object, Ref, dig, dra_slices, quantity
from pyinfra_kubevirt.objects.run_state import is_about_to_run
from pyinfra_kubevirt.objects.stragglers import node_of, only_stragglers_remain, pinned_node

Objects = tuple[Object, ...]

CREATED_BY = "kubevirt.io/created-by"
HOSTNAME = "kubernetes.io/hostname"
SELECTED_NODE = "volume.kubernetes.io/selected-node"
# The resources of a guest's `pci_devices` and `usb_devices` begin with these.
PCI_DEVICE_PREFIX, USB_DEVICE_PREFIX = "pci.kubevirt.io/", "usb.kubevirt.io/"
STATE_OF = "persistent-state-for"
"""The label by which KubeVirt finds a guest's TPM and EFI state."""


def full_name(obj: Object) -> str:
    return f"{obj['metadata'].get('namespace', 'default')}/{obj['metadata']['name']}"


def is_live(obj: Object) -> bool:
    """Return whether a pod or an instance has not ended, and so holds or wants its devices."""
    return dig(obj, "status", "phase") not in ("Succeeded", "Failed")


def devices_asked(spec: Object, lists: Sequence[str] = ("gpus", "hostDevices")) -> list[str]:
    """For each card in an instance's spec, its resource name, or the template of its claim."""
    entries = [each for key in lists for each in dig(spec, "domain", "devices", key, default=[])]
    templates = dra_slices.templates_of(spec)
    names = (each.get("deviceName") or templates.get(each.get("claimName")) for each in entries)
    return list(filter(None, names))


def is_template(asked: str) -> bool:
    return "/" not in asked


def devices_held(pod: Object, resource: str) -> int:
    if is_template(resource):
        return list(dra_slices.templates_of(pod["spec"]).values()).count(resource)
    containers = dig(pod, "spec", "containers", default=[])
    return sum(
        quantity(dig(each, "resources", "limits", resource, default=0)) for each in containers
    )


def environment_key(resource: str, bus: str = "PCI") -> str:
    """Return the environment variable that tells a launcher its cards. Hyphens are kept."""
    return f"{bus}_RESOURCE_" + resource.upper().replace("/", "_").replace(".", "_")


def volume_node(volume: Object) -> str | None:
    node: str | None = dig(volume, "metadata", "annotations", SELECTED_NODE)
    return node


def guest_of(launcher: Object) -> str:
    owners = dig(launcher, "metadata", "ownerReferences", default=[launcher["metadata"]])
    return f"{launcher['metadata']['namespace']}/{owners[0]['name']}"


@dataclass(frozen=True, kw_only=True)
class ClusterState:
    nodes: Objects = ()
    kubevirt: Object | None = None
    cdi: Object | None = None
    workloads: Objects = ()
    """The Deployments and DaemonSets of the stack."""
    daemon_pods: Objects = ()
    storage_classes: Objects = ()
    storage_profiles: Objects = ()
    vms: Objects = ()
    vmis: Objects = ()
    launchers: Objects = ()
    data_volumes: Objects = ()
    claims: Objects = ()
    services: Objects = ()
    pools: Objects = ()
    advertisements: Objects = ()
    """MetalLB's advertisements, both L2 and BGP."""
    speakers: Objects = ()
    proofs: Objects = ()
    device_classes: Objects = ()
    resource_slices: Objects = ()
    resource_claims: Objects = ()
    warning_events: Objects = ()
    """Warning events, oldest first. They are read only while some guest is not ready."""
    environments: Mapping[str, Mapping[str, str]] = field(default_factory=dict)
    """The device variables of each launcher that could be asked, by `full_name`."""

    def node(self, name: str) -> Object | None:
        return next((node for node in self.nodes if node["metadata"]["name"] == name), None)

    def only_others_lag(self, obj: Object, node: str) -> bool:
        """Whether an add-on that is not ready lacks nothing but its pods on other nodes."""
        return self.node(node) is not None and only_stragglers_remain(
            obj, self.workloads, self.daemon_pods, lambda pod: node_of(pod) != node
        )

    def proof_record(self, ref: Ref) -> Object | None:
        return next((each for each in self.proofs if Ref.of(each) == ref), None)

    def allocatable(self, resource: str, node: str) -> int:
        return quantity(dig(self.node(node), "status", "allocatable", resource, default=0))

    def launchers_on(self, node: str) -> list[Object]:
        return [
            pod for pod in self.launchers if is_live(pod) and dig(pod, "spec", "nodeName") == node
        ]

    def holders(self, resource: str, node: str) -> list[str]:
        """A guest's name for each unit of the resource that it holds on the node."""
        launchers = self.launchers_on(node)
        return [guest_of(pod) for pod in launchers for _ in range(devices_held(pod, resource))]

    def card_holders(self, node: str) -> dict[str, str]:
        """The guest that holds each card on the node, by the card's address or a vGPU's UUID."""
        return self.claimants(node) | {
            address: guest_of(pod)
            for pod in self.launchers_on(node)
            for key, value in self.environments.get(full_name(pod), {}).items()
            if "PCI_RESOURCE_" in key
            for address in filter(None, value.split(","))
        }

    def given(self, launcher: Object, resource: str) -> list[str] | None:
        """Return the addresses or UUIDs that a launcher received; None if it could not be asked."""
        if is_template(resource):
            templates = dra_slices.templates_of(launcher["spec"])
            made = dig(launcher, "status", "resourceClaimStatuses", default=[])
            names = [resource] + [
                each.get("resourceClaimName")
                for each in made
                if templates[each["name"]] == resource
            ]
            wanted = {f"{launcher['metadata']['namespace']}/{name}" for name in names}
            claims = (claim for claim in self.resource_claims if full_name(claim) in wanted)
            return [d.address for c in claims for d in dra_slices.allocated(c, self.slice_devices)]
        if (environment := self.environments.get(full_name(launcher))) is None:
            return None
        key = environment_key(resource)
        value = environment.get(key) or environment.get(f"MDEV_{key}", "")
        return list(filter(None, value.split(",")))

    @cached_property
    def slice_devices(self) -> list[dra_slices.SliceDevice]:
        return dra_slices.published(self.resource_slices)

    def claimants(self, node: str) -> dict[str, str]:
        """The guest or the pod that has a DRA claim on each card of the node, by its address."""
        guests = {full_name(pod): guest_of(pod) for pod in self.launchers}
        found = {}
        for claim in self.resource_claims:
            user = dig(claim, "status", "reservedFor", default=[claim["metadata"]])[0]
            name = f"{claim['metadata']['namespace']}/{user['name']}"
            for device in dra_slices.allocated(claim, self.slice_devices):
                if device.node == node:
                    found[device.address] = guests.get(name, name)
        return found

    def waiting_for(self, resource: str, node: str | None = None) -> list[str]:
        """Return a guest's name for each unit of the resource that the guest is about to take.

        With `node`, only guests that can run on that node count.
        """
        placed = {
            guest_of(pod) for pod in self.launchers if is_live(pod) and dig(pod, "spec", "nodeName")
        }
        wanting = {
            full_name(vm): dig(vm, "spec", "template", "spec", default={})
            for vm in self.vms
            if is_about_to_run(vm)
        }
        wanting |= {full_name(vmi): vmi["spec"] for vmi in self.vmis if is_live(vmi)}
        return [
            name
            for name, spec in wanting.items()
            for asked in devices_asked(spec)
            if asked == resource
            and name not in placed
            and (node is None or self.home_of(name, spec) in (None, node))
        ]

    def has_guests_on(self, node: str) -> bool:
        specs = {full_name(vm): dig(vm, "spec", "template", "spec", default={}) for vm in self.vms}
        return any(self.home_of(name, spec) == node for name, spec in specs.items())

    def home_of(self, guest: str, spec: Object) -> str | None:
        """The one node that an instance can run on, by its affinity or by its disks."""
        namespace = guest.partition("/")[0]
        disks = {f"{namespace}/{dig(v, 'dataVolume', 'name')}" for v in spec.get("volumes", [])}
        nodes = (volume_node(each) for each in self.data_volumes if full_name(each) in disks)
        return pinned_node(spec) or next(filter(None, nodes), None)
