"""What our operations stand on: one session per host, and steps that fail cleanly."""

from pyinfra_kubevirt.runtime.session import Session
from pyinfra_kubevirt.runtime.stage import run_as_file, stage
from pyinfra_kubevirt.runtime.step import Change, Steps, check, cluster_wide, on_control_plane, step

__all__ = [
    "Change",
    "Session",
    "Steps",
    "check",
    "cluster_wide",
    "on_control_plane",
    "run_as_file",
    "stage",
    "step",
]
