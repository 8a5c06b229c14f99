"""Whether a cluster with guests can be installed on this machine."""

from collections.abc import Iterator, Sequence
from ipaddress import IPv4Network

from pyinfra_kubevirt.findings import Finding, Severity
from pyinfra_kubevirt.host.cards import select
from pyinfra_kubevirt.host.state import HostState, Route
from pyinfra_kubevirt.settings import Settings
from pyinfra_kubevirt.settings.guests import Guest

_SUPPORTED = {("ubuntu", "24.04"), ("ubuntu", "26.04"), ("debian", "13")}
_UNINSTALL = {
    "k3s": "sudo k3s-uninstall.sh (on an agent, k3s-agent-uninstall.sh)",
    "rke2": "sudo rke2-uninstall.sh",
    "k0s": "sudo k0s stop && sudo k0s reset",
    "microk8s": "sudo snap remove --purge microk8s",
}
_POD_INTERFACES = ("cali", "tunl", "vxlan.calico", "veth", "cni", "flannel", "cilium", "kube-")
# The routing daemon's name, and the number that Calico's own agent marks its routes with.
_POD_PROTOCOLS = ("bird", "80")


def os_is_supported(state: HostState, settings: Settings) -> Iterator[Finding]:
    release = state.os_release
    if (release.get("ID"), release.get("VERSION_ID")) not in _SUPPORTED:
        yield Finding(
            "os-unsupported",
            f"the host runs {release.get('PRETTY_NAME', 'an unknown system')}; the stages are "
            "made for Ubuntu 24.04, Ubuntu 26.04 and Debian 13",
            "Install one of those, or add os-unsupported to waived_findings to try anyway.",
        )


def offers_cards(state: HostState, settings: Settings) -> bool:
    return not state.is_seen or not select(state, settings).is_spared


def kvm_is_available(
    state: HostState, settings: Settings, guests: Sequence[Guest] = ()
) -> Iterator[Finding]:
    has_extensions = state.machine != "x86_64" or state.cpu_flags & {"vmx", "svm"}
    if (state.has_kvm and has_extensions) or not (guests or offers_cards(state, settings)):
        return
    if has_extensions:
        problem = "the CPU can run guests, but /dev/kvm is missing"
        module = "kvm_amd" if "svm" in state.cpu_flags else "kvm_intel"
        remedy = f"sudo modprobe {module}\nIf that fails, enable VT-x or SVM in the firmware."
    elif "hypervisor" in state.cpu_flags:
        problem = "this host is a VM without nested virtualisation: its CPU has no vmx or svm flag"
        remedy = "Enable nesting in its hypervisor, or set allow_emulation for a trial."
    else:
        problem = "the CPU has no vmx or svm flag"
        remedy = "Enable VT-x or SVM in the firmware; it is a separate switch from the IOMMU."
    if settings.allow_emulation:
        problem = f"guests are emulated, which is very slow: {problem}"
        yield Finding("kvm-emulated", problem, "Use a host with KVM for work.", Severity.WARNING)
    else:
        yield Finding("kvm-missing", problem, remedy)


def no_other_distribution(state: HostState, settings: Settings) -> Iterator[Finding]:
    for distribution, paths in state.residue.items():
        yield Finding(
            "kubernetes-residue",
            f"{distribution} is installed or has left files behind, which would clash with "
            f"kubeadm\n{', '.join(paths)}",
            "Back up that cluster's volumes first, since its uninstaller deletes them. Then: "
            f"{_UNINSTALL[distribution]}, remove what remains of these paths, and reboot.",
        )


def ranges_are_free(state: HostState, settings: Settings) -> Iterator[Finding]:
    for key, network in (("pod_cidr", settings.pod_cidr), ("service_cidr", settings.service_cidr)):
        clashes = [
            f"{route.network} ({route.interface or 'no interface'})"
            for route in state.routes
            # Anything wider than a /8 is a default route, or half of one from a VPN.
            if route.network.prefixlen >= 8
            and route.network.overlaps(network)
            and not _is_the_clusters_own(state, route, network)
        ]
        if clashes:
            yield Finding(
                "cidr-overlap",
                f"{key} {network} overlaps the host's route to {', '.join(clashes)}",
                f"Set {key} to a private range that your network does not use.",
            )


def _is_the_clusters_own(state: HostState, route: Route, network: IPv4Network) -> bool:
    return (
        state.node.has_kubelet
        and route.network.subnet_of(network)
        and (route.interface.startswith(_POD_INTERFACES) or route.protocol in _POD_PROTOCOLS)
    )


def node_address_is_fixed(state: HostState, settings: Settings) -> Iterator[Finding]:
    advertised = state.node.advertise_address
    address = advertised or settings.node_address or state.default_address
    matches = [each for each in state.interface_addresses if each.ip == address]
    if address is None or not state.interface_addresses:
        return
    if not matches:
        origin = "the cluster was built on" if advertised else "node_address is"
        yield Finding(
            "node-address-absent",
            f"{origin} {address}, but the host has {', '.join(map(str, state.addresses))}",
            f"Give the host {address}" + ("." if advertised else ", or correct node_address."),
        )
    elif matches[0].is_dynamic:
        yield Finding(
            "node-address-dynamic",
            f"{address} comes from DHCP, and the cluster stops working if it changes",
            "Reserve it in the DHCP server, or make it static.",
            Severity.WARNING,
        )
