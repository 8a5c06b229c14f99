"""Settings for the machine and its cards."""

from typing import Literal, Self

from pydantic import Field, ValidationInfo, field_validator, model_validator

from pyinfra_kubevirt.settings.values import (
    Count,
    Function,
    Image,
    Many,
    PciAddress,
    PciId,
    Positive,
    ResourceName,
    Section,
    Text,
    VgpuType,
    Word,
)


class HostSettings(Section):
    """Consent, timeouts and waivers."""

    allow_reboot: bool = Field(
        False,
        description="Let stage 00 reboot the host when its changes need a reboot. On OpenShift, "
        "let it drain and reboot the nodes of the pool.",
    )
    allow_guest_shutdown: bool = Field(
        False,
        description="Let a reboot, a change of `dedicated_cpus` or `hugepages`, a disk's growth, "
        "a snapshot, a backup, a clone or a rename shut down the guests that it needs to be off.",
    )
    allow_emulation: bool = Field(
        False, description="Let guests run without KVM, in emulation. Far too slow for real work."
    )
    reboot_timeout: Positive = Field(
        900, description="Seconds to wait for a host to come back from a reboot."
    )
    wait_timeout: Positive = Field(900, description="Seconds to wait for anything in the cluster.")
    # systemd itself cuts a shutdown short after 30 minutes.
    host_shutdown_grace: Positive = Field(
        600,
        le=1500,
        description="Seconds for which a `reboot` or `poweroff` of the host waits for its guests "
        "to shut down. At most 1500.",
    )
    take_out_of_service: Many[Text] = Field(
        (),
        description="The inventory hosts whose guests `deploys/maintenance.py` shuts down and "
        "keeps off.",
    )
    put_in_service: Many[Text] = Field(
        (),
        description="The inventory hosts whose guests `deploys/maintenance.py` starts again.",
    )
    confirm_reset: Many[Text] = Field(
        (),
        description="The inventory hosts from which `deploys/reset.py` may remove what the stages "
        "installed.",
    )
    confirm_delete_disks: Many[Text] = Field(
        (),
        description="The inventory hosts on which a reset may also delete the guests' disks and "
        "TPM state.",
    )
    waived_findings: Many[Word] = Field(
        (), description="The codes of findings to treat as warnings instead of errors."
    )

    @field_validator("put_in_service")
    @classmethod
    def _goes_one_way(cls, names: tuple[str, ...], info: ValidationInfo) -> tuple[str, ...]:
        if both := [name for name in names if name in info.data.get("take_out_of_service", ())]:
            raise ValueError(f"take_out_of_service names {', '.join(both)} too")
        return names


class GpuSettings(Section):
    """GPUs."""

    gpu_pci_addresses: Many[PciAddress] = Field(
        (),
        description="PCI addresses of the GPUs to pass through. If unset, the host's only idle "
        "GPU.",
    )
    gpu_extra_functions: Many[PciAddress] = Field(
        (),
        description="Addresses of PCI functions that belong to a chosen GPU but have another "
        "vendor's id.",
    )
    expected_gpu_pci_id: PciId | None = Field(
        None,
        description="The vendor and device id that each chosen GPU must have. Any other is "
        "refused.",
    )
    gpu_pci_vendor_selector: PciId | None = Field(
        None, description="Another name for `expected_gpu_pci_id`."
    )
    expected_gpu_count: Count | None = Field(
        None, description="How many GPUs must be chosen. Any other number is refused."
    )
    gpu_resource_name: ResourceName | None = Field(
        None,
        description="The resource name by which guests ask for a GPU. If unset, derived from its "
        "PCI id.",
    )
    gpu_resource_names: dict[PciId, ResourceName] = Field(
        {},
        description="Resource names by PCI id, for several GPU models or for their other "
        "functions.",
    )
    gpu_functions: Many[Function] = Field(
        (),
        description="Which other functions of a GPU go to the guest with it: `audio`, `usb` or a "
        "PCI id.",
    )
    gpu_provider: Literal["kubevirt", "nvidia-plugin", "dra"] = Field(
        "kubevirt", description="The component that hands GPUs to guests; see providers.md."
    )
    gpu_mode: Literal["passthrough", "vgpu"] = Field(
        "passthrough",
        description="Whether a guest gets a whole GPU (`passthrough`) or a share of one (`vgpu`).",
    )
    vgpu_types: Many[VgpuType] = Field(
        (),
        description="The vGPU types that this host's GPUs offer, such as `T4-4Q` or `nvidia-232`.",
    )
    gpu_defaults: bool = Field(
        True,
        description="Use the library's default resource names for NVIDIA's plugin and its default "
        "vGPU types, as well as `gpu_resource_names` and `vgpu_types`.",
    )
    gpu_proof_image: Image | None = Field(
        None,
        description="The container disk of the disposable VM that proves passthrough, booted "
        "under EFI. If unset, the Fedora image of KubeVirt's own tests at "
        "`kubevirt_version`.",
    )

    @field_validator("gpu_pci_vendor_selector")
    @classmethod
    def _agrees_with_id(cls, selector: str | None, info: ValidationInfo) -> str | None:
        expected = info.data.get("expected_gpu_pci_id")
        if selector and expected and selector != expected:
            raise ValueError(f"expected the same id as expected_gpu_pci_id ({expected})")
        return selector

    @model_validator(mode="after")
    def _suit_the_provider(self) -> Self:
        is_dra, is_vgpu = self.gpu_provider == "dra", self.gpu_mode == "vgpu"
        names_vgpus = is_vgpu and self.gpu_provider == "nvidia-plugin" and self.vgpu_types
        faults = {
            'gpu_mode="vgpu" does not work with gpu_provider="dra"': is_dra and is_vgpu,
            'vgpu_types needs gpu_mode="vgpu"': self.vgpu_types and not is_vgpu,
            "gpu_functions works only for whole cards from a device plugin": (
                self.gpu_functions and (is_dra or is_vgpu)
            ),
            "gpu_resource_name does nothing here: the provider chooses the names": (
                self.gpu_resource_name and (is_dra or names_vgpus)
            ),
        }
        if any(faults.values()):
            raise ValueError("\n".join(fault for fault, applies in faults.items() if applies))
        return self

    @property
    def binds_cards(self) -> bool:
        """Whether the cards are bound to vfio-pci permanently, so that the host cannot use them."""
        return self.gpu_provider != "dra" and self.gpu_mode == "passthrough"

    @property
    def gpu_pci_id(self) -> str | None:
        return self.expected_gpu_pci_id or self.gpu_pci_vendor_selector

    def resource_name(self, pci_id: str) -> str:
        """The one name that the KubeVirt CR, the node and the guests use for a card model."""
        derived = self.gpu_resource_name or _derived_name("gpu", pci_id)
        return self.gpu_resource_names.get(pci_id, derived)

    def function_name(self, pci_id: str) -> str:
        return self.gpu_resource_names.get(pci_id, _derived_name("function", pci_id))


def _derived_name(kind: str, pci_id: str) -> str:
    vendor, device = pci_id.split(":")
    domains = {"10de": "nvidia.com", "1002": "amd.com", "8086": "intel.com"}
    return f"{domains.get(vendor, 'gpu.kubevirt.io')}/{kind}-{vendor}-{device}"
