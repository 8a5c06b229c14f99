"""What is made of the refusals of sudo and sudo-rs."""

from types import SimpleNamespace

import pytest
from pyinfra.connectors import util

from pyinfra_kubevirt.remote import sudo


@pytest.mark.parametrize(
    "line",
    [
        "sudo: a password is required",
        "sudo-rs: interactive authentication is required",
        "sudo: interactive authentication is required",
    ],
)
def test_pyinfra_asks_for_the_password_and_tries_again(monkeypatch, line):
    monkeypatch.setattr(util, "getpass", lambda _: "open sesame")
    host = SimpleNamespace(print_prefix="", connector_data={})
    said = util.CommandOutput([util.OutputLine("stderr", line)])
    sudo.recognise_sudo_rs()
    status, _ = util.execute_command_with_sudo_retry(
        host, {}, lambda: (0 if host.connector_data else 1, said)
    )
    assert (status, host.connector_data) == (0, {"prompted_sudo_password": "open sesame"})


@pytest.mark.parametrize(
    ("output", "advice"),
    [
        ("Sorry, try again.\nsudo: 3 incorrect password attempts", "_sudo_password"),
        ("sudo: Authentication failed, try again.", "_sudo_password"),
        ("sudo-rs: I'm sorry me. I'm afraid I can't do that", "_sudo_password"),
        ("invalid option provided\nusage: sudo -h | -K | -k | -V", "0.2.11"),
    ],
)
def test_a_refusal_gets_its_remedy(output, advice):
    assert advice in sudo.remedy_for(output)


def test_a_failure_of_the_command_itself_is_not_blamed_on_sudo():
    assert sudo.remedy_for("E: Unable to locate package sudo") is None
