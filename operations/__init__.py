"""Operations that work on their own. Those that docs/library.md lists are the public ones."""

from pyinfra_kubevirt.operations import kubeadm, manifest, vfio

__all__ = ["kubeadm", "manifest", "vfio"]
