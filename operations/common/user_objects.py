"""Applies a user's objects beside the stages' fields, so that neither removes the other's."""

from collections.abc import Iterator

from pyinfra_kubevirt.addons import kubevirt, minio, pins
from pyinfra_kubevirt.findings import Finding, Refusal, Severity
from pyinfra_kubevirt.gpu import proof_record
from pyinfra_kubevirt.kube import field_managers as managers
from pyinfra_kubevirt.kube.client import Client, concurrently
from pyinfra_kubevirt.kube.diff import Difference, difference
from pyinfra_kubevirt.kube.ownership import FIELD_MANAGER
from pyinfra_kubevirt.objects import Object, Ref
from pyinfra_kubevirt.objects.labels import is_ours
from pyinfra_kubevirt.operations.common.bundles import installed_components
from pyinfra_kubevirt.remote.bundles import bundle
from pyinfra_kubevirt.runtime import Session


def compare(session: Session, objects: list[Object]) -> list[Difference]:
    lives = concurrently(session.objects.get, map(Ref.of, objects))
    owners = _Owners(session, objects)
    plans = [
        (_beside_stages(obj, live), live, owners.manager_for(live))
        for obj, live in zip(objects, lives, strict=True)
    ]
    if not any(lives):
        return [Difference(wanted, manager=manager) for wanted, _, manager in plans]
    compared = concurrently(lambda plan: difference(session.cluster, *plan), plans)
    session.judge(found for each in compared for found in _overlaps(each))
    return compared


def send(client: Client, change: Difference) -> Object:
    applied = client.apply(change.wanted, manager=change.manager)
    if change.live and change.manager == managers.USER_MANAGER:
        managers.keep_stage_fields(client, change.live)
    return applied


def _beside_stages(wanted: Object, live: Object | None) -> Object:
    if (wanted["apiVersion"].partition("/")[0], wanted["kind"]) == ("kubevirt.io", "KubeVirt"):
        return kubevirt.with_stage_entries(wanted, live)
    return wanted


def _overlaps(change: Difference) -> Iterator[Finding]:
    if change.manager != managers.USER_MANAGER or not (change.live and change.merged):
        return
    ref = Ref.of(change.live)
    for path, is_loss in managers.changed_stage_fields(change.live, change.merged):
        if ref.kind == "KubeVirt" and path in kubevirt.SHARED_LISTS:
            continue
        if is_loss:
            yield Finding(
                "stage-field-removed",
                f"{ref}: {path} is replaced whole, and would lose a part that a stage relies on",
                f"Include what is there now: see `kubectl get {ref.kind} {ref.name}"
                f"{f' -n {ref.namespace}' * bool(ref.namespace)} -o yaml`. "
                "If you added that part yourself, waive this.",
            )
        else:
            yield Finding(
                "stage-field-changed",
                f"{ref}: a stage sets {path} too, and its next run may set it back",
                "Use the setting for that field, if there is one: see docs/settings.md.",
                Severity.WARNING,
            )


class _Owners:
    """Tells the stages' objects from those that an earlier release's `manifest.apply` wrote."""

    def __init__(self, session: Session, objects: list[Object]) -> None:
        self._session = session
        self._given = set(map(_name, objects))
        self._bundles: dict[str, set[tuple[str, str]]] = {}
        self._installed: dict[str, str | None] | None = None

    def manager_for(self, live: Object | None) -> str:
        """Return the field manager under which to apply a user's object.

        An object that an earlier release's `manifest.apply` wrote keeps its manager, because only
        that manager can drop the fields that it set.
        """
        if live and managers.has_only_shared_manager(live) and not self._is_of_stage(live):
            return FIELD_MANAGER
        return managers.USER_MANAGER

    def _is_of_stage(self, live: Object) -> bool:
        ref = Ref.of(live)
        if managers.is_marked_by_stage(live) or ref.namespace == proof_record.NAMESPACE:
            return True
        # The object store's claim, Deployment and Service have one name, and no label.
        if (ref.namespace, ref.name) == (minio.NAMESPACE, minio.SERVICE.name):
            return is_ours(self._session.cluster.get(minio.ROOT_SECRET) or {})
        if self._installed is None:
            self._installed = installed_components(self._session)
        return any(
            ref.namespace in (None, namespace) and _name(live) in self._names_in(component)
            for component, namespace in self._installed.items()
        )

    def _names_in(self, component: str) -> set[tuple[str, str]]:
        """Return the kind and name of each object that a stage installs for `component`.

        Upstream's objects carry no label of ours, so only their bundle identifies them.
        """
        if component not in self._bundles:
            settings = self._session.settings
            is_in_site = component in pins.components(settings)
            try:
                names = set(map(_name, bundle(pins.manifest(settings, component))))
            except Refusal:
                if is_in_site:
                    raise
                names = set()
            # If site does not install this bundle and the user applies most of it, it is theirs.
            is_users = not is_in_site and 2 * len(names & self._given) > len(names)
            self._bundles[component] = set() if is_users else names
        return self._bundles[component]


def _name(obj: Object) -> tuple[str, str]:
    return obj["kind"], obj["metadata"]["name"]
