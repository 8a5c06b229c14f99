"""Guest settings that are allowed, but are more likely a slip than meant."""

from collections.abc import Iterator, Sequence

from pyinfra_kubevirt.findings import Finding, Severity
from pyinfra_kubevirt.objects import quantity
from pyinfra_kubevirt.settings.guest_values import MIB
from pyinfra_kubevirt.settings.guests import Guest
from pyinfra_kubevirt.settings.unattended import AUTO
from pyinfra_kubevirt.settings.user_data import is_for_windows

# What Windows Server Core needs. Every other edition needs more.
_LEAST_WINDOWS_MEMORY = 512 * MIB
_LEAST_DISK = 512 * MIB
_DRIVER_DISK = "10Gi"


def doubtful_settings(guests: Sequence[Guest]) -> Iterator[Finding]:
    for guest in guests:
        if _may_be_linux(guest):
            yield Finding(
                "guest-os-unset",
                f"guest {guest.name} has cloud_init and no os; is it Linux? It is set up as "
                "Windows, by default with Secure Boot, SATA and a Service for RDP, not SSH",
                'Give it "os": "linux". For Windows with cloudbase-init, give it "os": "windows".',
                Severity.WARNING,
            )
        elif guest.is_windows and quantity(guest.memory) < _LEAST_WINDOWS_MEMORY:
            yield _too_small(guest, f"{guest.memory} of memory, in which Windows does not start")
        if (
            guest.is_installed_from_cd
            and guest.disk_size
            and quantity(guest.disk_size) < _LEAST_DISK
        ):
            yield _too_small(guest, f"a disk of {guest.disk_size} to install a system on")
        if guest.gpu_driver == AUTO and quantity(guest.disk_size or 0) < quantity(_DRIVER_DISK):
            yield Finding(
                "guest-too-small",
                f"guest {guest.name} has gpu_driver, and a cloud image's own disk is too small "
                "for a driver",
                f"Give it a disk_size of at least {_DRIVER_DISK}.",
                Severity.WARNING,
            )


def _may_be_linux(guest: Guest) -> bool:
    if guest.cloud_init is None or guest.sysprep or "os" in guest.model_fields_set:
        return False
    return not is_for_windows(guest.cloud_init.get_secret_value())


def _too_small(guest: Guest, what: str) -> Finding:
    problem = f"guest {guest.name} has only {what}"
    return Finding("guest-too-small", problem, "Check the unit: Gi, not Mi.", Severity.WARNING)
