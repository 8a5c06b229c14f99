"""Runs `kubeadm upgrade` on a node."""

from pyinfra_kubevirt import yamlio
from pyinfra_kubevirt.cluster import upgrade
from pyinfra_kubevirt.findings import Refusal
from pyinfra_kubevirt.host import paths
from pyinfra_kubevirt.host.files import File, without_tokens
from pyinfra_kubevirt.operations.common import files
from pyinfra_kubevirt.runtime import Session

CONFIG = "/run/pyinfra-kubevirt-upgrade.yaml"


def run(session: Session) -> None:
    """Upgrade the control plane, or a worker's kubelet configuration. It can be repeated."""
    settings = session.settings
    config = upgrade.configuration(settings, is_worker=session.is_worker)
    files.store(session, CONFIG, File.of(yamlio.dump_all([config]), 0o600))
    arguments = "upgrade node" if session.is_worker else "upgrade apply --yes"
    command = f"kubeadm {arguments} --config {CONFIG}"
    result = session.shell.attempt(files.logged(command), secret=True)
    # kubeadm has renewed the administrator's certificate.
    session.forget_cluster()
    session.forget()
    if not result.ok:
        last = "\n".join(result.stderr.splitlines()[-25:])
        raise Refusal.of(
            "kubeadm-failed",
            f"`kubeadm {arguments}` failed:\n{without_tokens(last)}",
            f"See {paths.LAST_OUTPUT} and `journalctl -u kubelet -u containerd` on the host. "
            "Fix the cause and run again: the upgrade resumes.",
        )
    if saved := files.current(session, paths.KUBEADM_CONFIG):
        # Otherwise site would take the new version for a setting that kubeadm never read.
        text = upgrade.with_version(saved.text, settings.kubernetes_version)
        files.write(session, {paths.KUBEADM_CONFIG: File.of(text, saved.mode)})
