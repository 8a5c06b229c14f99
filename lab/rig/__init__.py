"""The cluster rig: a real control plane and real SSH, with stand-in hosts and add-ons."""

from lab.rig.control_plane import ApiServer
from lab.rig.host import Host
from lab.rig.images import make_qcow2
from lab.rig.rig import Rig
from lab.rig.running import Result, wait_until
from lab.rig.sysfs import Card
from lab.standin.api import ApiError

__all__ = ["ApiError", "ApiServer", "Card", "Host", "Result", "Rig", "make_qcow2", "wait_until"]
