"""Facts that work on their own: `pyinfra HOST fact pyinfra_kubevirt.facts.PciDevices`."""

from pyinfra_kubevirt.facts.iommu import IommuGroups
from pyinfra_kubevirt.facts.mdev import MdevTypes
from pyinfra_kubevirt.facts.pci import PciDevices
from pyinfra_kubevirt.facts.residue import K3sResidue

__all__ = ["IommuGroups", "K3sResidue", "MdevTypes", "PciDevices"]
