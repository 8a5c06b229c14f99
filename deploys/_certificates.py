"""The steps that come before the first use of the API, since they may be what brings it back."""

from pyinfra.context import ctx_host

from pyinfra_kubevirt.host.role import Role
from pyinfra_kubevirt.operations.cluster import certificates
from pyinfra_kubevirt.runtime.roster import role_of
from pyinfra_kubevirt.settings import Settings


def keep_certificates_valid(settings: Settings) -> None:
    if not settings.builds_cluster:
        return
    certificates.renewed(name="The control plane's certificates are not near their end")
    if role_of(ctx_host.get()) is Role.WORKER:
        certificates.worker_admitted(name="The worker's certificate has not lapsed")
