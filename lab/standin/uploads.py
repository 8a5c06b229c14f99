"""CDI's upload tokens and upload proxy."""

import secrets
import time

from lab.standin import transfers, web
from lab.standin.data_volumes import DataVolumes, room_in
from lab.standin.objects import dig

API = "upload.cdi.kubevirt.io/v1beta1"
TOKEN_SECONDS = 300
TOKEN_PREFIX = "upload-token-"  # so that a test can search for one


class Uploads:
    def __init__(self, volumes: DataVolumes) -> None:
        self.volumes = volumes
        self._tokens: dict[str, tuple[str, str, float]] = {}
        self.routes: web.Routes = {
            f"POST /apis/{API}/namespaces/([^/]+)/uploadtokenrequests": self._issue_token,
            "POST /v1beta1/upload(?:-async)?": self._upload,
            **web.discovery(API, {"uploadtokenrequests": "UploadTokenRequest"}),
        }

    def _issue_token(self, request: web.Request, namespace: str) -> None:
        body, token = request.json(), TOKEN_PREFIX + secrets.token_urlsafe(32)
        self._tokens[token] = body["spec"]["pvcName"], namespace, time.monotonic() + TOKEN_SECONDS
        request.answer(200, body | {"status": {"token": token}})

    def _upload(self, request: web.Request) -> None:
        token = request.headers.get("Authorization", "").removeprefix("Bearer ")
        name, namespace, expiry = self._tokens.get(token, ("", "", 0))
        if time.monotonic() > expiry:
            return request.answer(401)
        api = self.volumes.cluster.api
        if dig(api.get("DataVolume", name, namespace), "status.phase") != "UploadReady":
            return request.answer(503, f"{namespace}/{name} is not ready for an upload")
        claim = api.get("PersistentVolumeClaim", name, namespace)
        disk = self.volumes.disk_of(claim)
        if error := self.volumes.attempt(
            claim, lambda: transfers.store(request.body, disk, room_in(claim))
        ):
            return request.answer(500, f"Saving stream failed: {error}")
        return request.answer(200)
