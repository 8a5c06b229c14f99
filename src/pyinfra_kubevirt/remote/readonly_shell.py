"""A shell that only looks: root if that needs no prompt, and never a file on the host."""

from shlex import quote
from typing import Any

from pyinfra.api.arguments import pop_global_arguments
from pyinfra.api.hiddenvalue import HiddenValue
from pyinfra.api.host import Host

from pyinfra_kubevirt.facts.snapshot import HostSnapshot
from pyinfra_kubevirt.host.state import HostState
from pyinfra_kubevirt.remote.shell import Result, Shell
from pyinfra_kubevirt.remote.ssh import log_in

# pyinfra's own sudo would ask at the terminal, and put a password helper in the host's /tmp.
_AS_ROOT_IF_POSSIBLE = """
if [ "$(id -u)" = 0 ]; then
    printf '%s\\n' "$script" | sh -s
elif sudo -n true 2>/dev/null; then
    printf '%s\\n' "$script" | sudo -n sh -s
elif [ -n "$password" ] && printf '%s\\n' "$password" | sudo -S -k true 2>/dev/null &&
    # An early sudo-rs reads past the password, and would run an empty script.
    ! printf '%s\\n' "$password" false | sudo -S -k sh -s 2>/dev/null; then
    printf '%s\\n' "$password" "$script" | sudo -S -k -p '' sh -s
else
    printf '%s\\n' "$script" | sh -s
fi
"""


class ReadOnlyShell(Shell):
    def __init__(self, host: Host) -> None:
        """Connects, or refuses with the reason."""
        log_in(host)
        given: dict[str, Any] = dict(pop_global_arguments(host.state, host, {})[0])
        password = given.get("_sudo_password") or ""
        self._password = str(password.unmask() if isinstance(password, HiddenValue) else password)
        super().__init__(host, lambda: given | {"_sudo": False, "_sudo_password": None})
        self.become_root = False

    def attempt(self, script: str, *, secret: bool = False) -> Result:
        guarded = f"{{\n{script}\n}} </dev/null"
        values = f"script={quote(guarded)} password={quote(self._password)}"
        return super().attempt(values + _AS_ROOT_IF_POSSIBLE, secret=True)

    def snapshot(self) -> HostState:
        fact = HostSnapshot()
        output = self.read(f"set +e\n{fact.command()}", doing="looking at the host")
        return fact.process(output.split("\n"))
