"""Settings for where the cluster comes from."""

from typing import Literal

from pydantic import Field, ValidationInfo, field_validator

from pyinfra_kubevirt.settings.values import DnsName, Many, Name, PciId, Section, Text


class PlatformSettings(Section):
    """The platform."""

    platform: Literal["kubeadm", "existing", "openshift"] = Field(
        "kubeadm",
        description="Build a cluster (`kubeadm`), or use one that exists (`existing`, "
        "`openshift`).",
    )
    kubeconfig: Text | None = Field(
        None,
        description="The path, on the controller, of an existing cluster's kubeconfig. If unset, "
        "`$KUBECONFIG` or `~/.kube/config`.",
    )
    kube_context: Text | None = Field(
        None,
        description="The kubeconfig context to use. If unset, the kubeconfig's current context.",
    )
    control_plane_endpoint: DnsName | None = Field(
        None,
        description="A DNS name, with no port, under which nodes and kubeconfigs reach a new "
        "cluster's API. It cannot be added later. If unset, the control plane's address.",
    )
    openshift_pool: Name = Field(
        "worker",
        description="The MachineConfigPool of the OpenShift nodes that have GPUs. A change "
        "reboots every node in the pool.",
    )
    openshift_function_ids: Many[PciId] | None = Field(
        None,
        description="On OpenShift with no SSH to a node, the PCI ids of the GPUs' other "
        "functions, such as audio; `[]` if they have none.",
    )

    @field_validator("kubeconfig", "kube_context")
    @classmethod
    def _names_a_cluster_that_exists(cls, value: str | None, info: ValidationInfo) -> str | None:
        # If the setting were ignored, kubeadm would take over the machine that the inventory names.
        if value is not None and info.data.get("platform") == "kubeadm":
            raise ValueError('expected platform="existing" or "openshift" beside it')
        return value

    @field_validator("control_plane_endpoint")
    @classmethod
    def _names_a_cluster_to_build(cls, value: str | None, info: ValidationInfo) -> str | None:
        if value is not None and info.data.get("platform", "kubeadm") != "kubeadm":
            raise ValueError('expected platform="kubeadm" beside it')
        return value

    @property
    def builds_cluster(self) -> bool:
        return self.platform == "kubeadm"
