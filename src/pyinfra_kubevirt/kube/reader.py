"""The reading half of the client, and a cluster that does not exist yet."""

import builtins
from typing import Protocol

from pyinfra_kubevirt.objects import Object, Ref


class ObjectReader(Protocol):
    def serves(self, api_version: str, kind: str) -> bool: ...

    def get(self, ref: Ref) -> Object | None: ...

    def list(
        self, api_version: str, kind: str, namespace: str | None = None, labels: str = ""
    ) -> builtins.list[Object]: ...


class EmptyCluster:
    """What a preview reads where an earlier step would create the cluster."""

    def serves(self, api_version: str, kind: str) -> bool:
        return False

    def get(self, ref: Ref) -> Object | None:
        return None

    def list(
        self, api_version: str, kind: str, namespace: str | None = None, labels: str = ""
    ) -> builtins.list[Object]:
        return []
