"""Saves a guest's screen on the controller, to show why it does not get on."""

from datetime import datetime

from pyinfra_kubevirt.findings import Refusal
from pyinfra_kubevirt.guests.endpoint import screen_command
from pyinfra_kubevirt.kube.errors import ApiError
from pyinfra_kubevirt.objects import Ref
from pyinfra_kubevirt.remote.downloads import cache_folder
from pyinfra_kubevirt.remote.launcher import Launcher


def with_screen(code: str, problem: str, remedy: str, launcher: Launcher) -> Refusal:
    """Return a refusal that names a screenshot, and the command that opens the live screen."""
    name = Ref.of(launcher.vmi).name
    file = cache_folder("screenshots") / f"{name}-{datetime.now():%Y%m%d-%H%M%S}.png"
    try:
        file.parent.mkdir(0o700, parents=True, exist_ok=True)
        file.write_bytes(launcher.screenshot())
        seen = f"Its screen is saved in {file}"
    except (ApiError, OSError) as error:
        seen = f"Its screen could not be saved: {getattr(error, 'message', error)}"
    return Refusal.of(
        code, f"{problem}\n{seen}", f"Open the screen: {screen_command(name)}\n{remedy}"
    )
