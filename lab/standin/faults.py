"""Ways to make the stand-ins misbehave. They are read from a ConfigMap."""

from dataclasses import dataclass, field

CONFIG_MAP = ("standin-faults", "kube-system")


@dataclass(frozen=True, kw_only=True)
class Faults:
    image_pull: str = ""  # part of the name or image of pods whose image cannot be pulled
    crash_loop: str = ""  # likewise, for pods that keep crashing
    launcher_unschedulable: bool = False
    launcher_without_env: bool = False  # PCI_RESOURCE_* is missing from the launcher
    request_dropped: bool = False  # a policy strips the GPUs from each new instance
    guest_fails_to_start: bool = False  # the instance fails before it has run
    stop_conflicts: bool = False  # every other stop meets a write of virt-controller's
    guest_vanishes: bool = False  # at a stop, with no last phase and no event
    guest_without_card: bool = False
    guest_unassigned_bar: bool = False
    guest_silent: bool = False  # the user data never runs
    guest_console: str = ""  # what the guest prints in place of running its user data
    kubevirt_restart_seconds: float = 0.5  # after CDI's install; the real one takes minutes
    guest_start_overruns: float = 0  # seconds that a start lasts beyond virt-handler's 20
    guest_ignores_shutdown: float = 0  # seconds that stand for the whole grace period
    no_agent: bool = False
    agent_output: str = ""  # what any command prints in a guest that has not really booted
    lan_lease: str = ""  # the address that a guest gets on the LAN; empty for no DHCP server
    freeze_error: str = ""  # what the agent answers to a freeze
    guest_timezone: str = ""  # as the agent reports it: "Pacific Standard Time, -28800"
    card_dead_after_reset: bool = False
    import_error: str = ""
    upload_proxy_errors: int = 0  # so many uploads to each claim get a 500 with no body
    conversion_error: str = ""  # with which the upload server ends, after it has answered 200
    disk_full: bool = False
    pool_degrades: bool = False  # an OpenShift node fails to take its new configuration
    dra_keeps_card: bool = False  # it stays on vfio-pci after its claim has gone
    rdp_backend: str = ""  # the loopback host:port that answers on a guest's port 3389
    # For console, vnc or portforward/PORT: the loopback port that plays the guest's end.
    guest_streams: dict[str, int] = field(default_factory=dict)
