"""Joins the user's cloud-init data with the cloud configs of `ssh_keys` and `gpu_driver`."""

import hashlib
from collections.abc import Sequence
from email import message_from_string
from email.message import Message
from email.mime.multipart import MIMEMultipart
from email.mime.text import MIMEText
from typing import Any

import yaml

from pyinfra_kubevirt.settings.linux_driver import driver_config
from pyinfra_kubevirt.settings.user_data import CLOUD_CONFIG, MOST_BYTES, is_mime


def with_additions(user_data: str, keys: Sequence[str], *, has_driver: bool = False) -> str:
    """Return user data that also gives the default user these keys, and installs the driver.

    The user's own text is not edited. It becomes the first part of a MIME message.
    """
    # By default, cloud-init lets a later part replace the user's own lists. The driver's command
    # goes before the user's commands, which may need the driver.
    configs: dict[str, dict[str, Any]] = {
        "append": {"ssh_authorized_keys": list(keys)} if keys else {},
        "prepend": driver_config() if has_driver else {},
    }
    texts = {
        order: f"{CLOUD_CONFIG}\n{yaml.safe_dump(config, width=MOST_BYTES)}"
        for order, config in configs.items()
        if config
    }
    if len(texts) + bool(user_data) <= 1:
        return user_data + "".join(texts.values())
    parts: list[Message] = []
    if user_data:
        # cloud-init tells what a text/plain part is by its first line.
        plain = MIMEText(user_data, "plain", "utf-8")
        parts.append(message_from_string(user_data) if is_mime(user_data) else plain)
    for order, config in texts.items():
        parts.append(ours := MIMEText(config, "cloud-config", "utf-8"))
        ours["Merge-Type"] = f"list({order})+dict(no_replace,recurse_list)+str()"
    # A random boundary would change the Secret at every run.
    boundary = hashlib.sha256(user_data.encode()).hexdigest()
    return MIMEMultipart(boundary=boundary, _subparts=parts).as_string()
