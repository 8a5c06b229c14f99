"""The lab: a throwaway Debian host under QEMU, with an IOMMU and emulated cards."""
