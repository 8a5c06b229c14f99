"""CDI's upload proxy, in whichever namespace CDI was installed."""

from dataclasses import dataclass

from pyinfra_kubevirt.kube.wait import wait_until
from pyinfra_kubevirt.manifests.cdi import UPLOAD_PROXY, UPLOAD_PROXY_CA
from pyinfra_kubevirt.objects import Object, Ref, dig
from pyinfra_kubevirt.operations._volumes import volume_status
from pyinfra_kubevirt.runtime import Session
from pyinfra_kubevirt.status import Status, progressing, ready

ENDPOINT = "/v1beta1/upload-async"


@dataclass(frozen=True)
class Proxy:
    service: Object
    authority: str

    @property
    def host(self) -> str:
        """The name in its certificate."""
        return f"{UPLOAD_PROXY}.{Ref.of(self.service).namespace}.svc"


def await_proxy(session: Session, volume: Ref) -> Proxy:
    """Returns once the volume accepts an upload."""
    client = session.cluster
    found: list[Proxy] = []

    def accepts_uploads() -> Status:
        if dig(client.get(volume), "status", "phase") != "UploadReady":
            status = volume_status(session, volume)
            return progressing("it is not ready for one") if status.is_ready else status
        for service in client.list("v1", "Service", fields=f"metadata.name={UPLOAD_PROXY}"):
            bundle = client.get(Ref("v1", "ConfigMap", UPLOAD_PROXY_CA, Ref.of(service).namespace))
            if authority := dig(bundle, "data", "ca-bundle.crt"):
                found.append(Proxy(service, authority))
        return ready() if found else progressing("CDI has no upload proxy yet")

    wait_until(
        client,
        accepts_uploads,
        what=f"{volume} to accept an upload",
        timeout=session.settings.wait_timeout,
        wake_on=[volume],
        code="import-failed",
    )
    return found[0]


def new_token(session: Session, volume: Ref) -> str:
    """It lets one upload begin within five minutes."""
    request = Ref(
        "upload.cdi.kubevirt.io/v1beta1", "UploadTokenRequest", volume.name, volume.namespace
    )
    answer = session.cluster.create(request.stub(spec={"pvcName": volume.name}))
    return str(answer["status"]["token"])
