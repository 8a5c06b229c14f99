"""The stages. Each takes an optional `Settings`, and pyinfra's global arguments."""

from pyinfra_kubevirt.deploys._importing import garbage_collection_paused

with garbage_collection_paused():
    from pyinfra_kubevirt.deploys.backup import backup
    from pyinfra_kubevirt.deploys.kernel import kernel
    from pyinfra_kubevirt.deploys.maintenance import maintenance
    from pyinfra_kubevirt.deploys.openshift import openshift
    from pyinfra_kubevirt.deploys.reset import reset
    from pyinfra_kubevirt.deploys.restore import restore
    from pyinfra_kubevirt.deploys.s00_host import host
    from pyinfra_kubevirt.deploys.s01_preflight import preflight
    from pyinfra_kubevirt.deploys.s02_kubernetes import kubernetes
    from pyinfra_kubevirt.deploys.s03_storage import storage
    from pyinfra_kubevirt.deploys.s04_kubevirt import kubevirt
    from pyinfra_kubevirt.deploys.s05_minio_cdi import minio_cdi
    from pyinfra_kubevirt.deploys.s06_gpu import gpu
    from pyinfra_kubevirt.deploys.s07_windows_vm import windows_vm
    from pyinfra_kubevirt.deploys.s08_validation import validation
    from pyinfra_kubevirt.deploys.s09_metrics_server import metrics_server
    from pyinfra_kubevirt.deploys.s10_windows_vm_runtime import windows_vm_runtime
    from pyinfra_kubevirt.deploys.s11_lifecycle_validation import lifecycle_validation
    from pyinfra_kubevirt.deploys.s12_lan import lan
    from pyinfra_kubevirt.deploys.s13_metallb import metallb
    from pyinfra_kubevirt.deploys.s14_windows_vm_reimport import windows_vm_reimport
    from pyinfra_kubevirt.deploys.site import site
    from pyinfra_kubevirt.deploys.upgrade import upgrade

__all__ = [
    "backup",
    "gpu",
    "host",
    "kernel",
    "kubernetes",
    "kubevirt",
    "lan",
    "lifecycle_validation",
    "maintenance",
    "metallb",
    "metrics_server",
    "minio_cdi",
    "openshift",
    "preflight",
    "reset",
    "restore",
    "site",
    "storage",
    "upgrade",
    "validation",
    "windows_vm",
    "windows_vm_reimport",
    "windows_vm_runtime",
]
