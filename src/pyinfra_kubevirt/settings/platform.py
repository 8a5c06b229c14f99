"""Settings for where the cluster comes from."""

from typing import Literal

from pydantic import Field, ValidationInfo, field_validator

from pyinfra_kubevirt.settings.values import Many, Name, PciId, Section, Text


class PlatformSettings(Section):
    """The platform."""

    platform: Literal["kubeadm", "existing", "openshift"] = Field(
        "kubeadm", description="Build a cluster with kubeadm, or use one that is there."
    )
    kubeconfig: Text | None = Field(
        None, description="A file on the controller. Unset, `$KUBECONFIG` or `~/.kube/config`."
    )
    kube_context: Text | None = Field(None, description="Unset, that file's current context.")
    openshift_pool: Name = Field(
        "worker", description="The MachineConfigPool of the nodes with cards. All of it reboots."
    )
    openshift_function_ids: Many[PciId] | None = Field(
        None, description="With no SSH, the ids of the cards' other functions; `[]` if none."
    )

    @field_validator("kubeconfig", "kube_context")
    @classmethod
    def _names_a_cluster_that_exists(cls, value: str | None, info: ValidationInfo) -> str | None:
        # Ignoring it would have kubeadm take over the machine that the inventory names.
        if value is not None and info.data.get("platform") == "kubeadm":
            raise ValueError('expected platform="existing" or "openshift" beside it')
        return value

    @property
    def builds_cluster(self) -> bool:
        return self.platform == "kubeadm"
