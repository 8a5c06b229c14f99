"""Settings for the machine and its cards."""

from pydantic import Field, ValidationInfo, field_validator

from pyinfra_kubevirt.settings.values import (
    Count,
    Image,
    Many,
    PciAddress,
    PciId,
    Positive,
    ResourceName,
    Section,
    Word,
)


class HostSettings(Section):
    """Consent, patience and waivers."""

    allow_reboot: bool = Field(False, description="Let stage 00 reboot the host when it must.")
    allow_guest_shutdown: bool = Field(
        False, description="Let a reboot shut down the guests that run on the host."
    )
    allow_emulation: bool = Field(
        False, description="Run guests without KVM. Far too slow for real work."
    )
    reboot_timeout: Positive = Field(900, description="Seconds to wait for a rebooted host.")
    wait_timeout: Positive = Field(900, description="Seconds to wait for anything in the cluster.")
    waived_findings: Many[Word] = Field((), description="Finding codes to treat as warnings.")


class GpuSettings(Section):
    """Cards."""

    gpu_pci_addresses: Many[PciAddress] = Field(
        (), description="The cards to pass through. Unset, the host's only idle GPU."
    )
    gpu_extra_functions: Many[PciAddress] = Field(
        (), description="Functions of those cards that carry another vendor's id."
    )
    expected_gpu_pci_id: PciId | None = Field(
        None, description="Refuse a card with any other vendor and device id."
    )
    gpu_pci_vendor_selector: PciId | None = Field(
        None, description="Another name for `expected_gpu_pci_id`."
    )
    expected_gpu_count: Count | None = Field(
        None, description="Refuse unless exactly this many cards are chosen."
    )
    gpu_resource_name: ResourceName | None = Field(
        None, description="The name guests ask for. Unset, derived from the id."
    )
    gpu_proof_image: Image | None = Field(
        None, description="Disk of the proof VM. Unset, KubeVirt's CirrOS at `kubevirt_version`."
    )

    @field_validator("gpu_pci_vendor_selector")
    @classmethod
    def _agrees_with_id(cls, selector: str | None, info: ValidationInfo) -> str | None:
        expected = info.data.get("expected_gpu_pci_id")
        if selector and expected and selector != expected:
            raise ValueError(f"expected the same id as expected_gpu_pci_id ({expected})")
        return selector

    @property
    def gpu_pci_id(self) -> str | None:
        return self.expected_gpu_pci_id or self.gpu_pci_vendor_selector

    def resource_name(self, pci_id: str) -> str:
        """The one name that the KubeVirt CR, the node and the guests use for a card model."""
        vendor, device = pci_id.split(":")
        domains = {"10de": "nvidia.com", "1002": "amd.com", "8086": "intel.com"}
        derived = f"{domains.get(vendor, 'gpu.kubevirt.io')}/gpu-{vendor}-{device}"
        return self.gpu_resource_name or derived
