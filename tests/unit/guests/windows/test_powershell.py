"""Our scripts under a real PowerShell 7. Windows' own cmdlets and programs are stand-ins."""

import json
import os
import subprocess
from base64 import b64decode
from importlib.resources import files
from pathlib import Path

import pytest

from lab.programs import ensure_powershell
from pyinfra_kubevirt.guests.agent_commands import command_for, whole_answer
from pyinfra_kubevirt.guests.check_card_drivers import parse_cards
from pyinfra_kubevirt.guests.windows.answer_file import answers_secret
from pyinfra_kubevirt.guests.windows.setup_status import SetupStatus

COMPLETE = "IMAGE_STATE_COMPLETE"
DEVICES = [
    {"PNPDeviceID": r"ACPI\PNP0303\4", "CompatibleID": None},
    {"PNPDeviceID": r"PCI\VEN_8086&DEV_2922\3", "CompatibleID": [r"PCI\CC_0106"]},
    {"PNPDeviceID": r"PCI\VEN_1234&DEV_1111\3", "CompatibleID": [r"PCI\CC_0300"]}
    | {"Service": "BasicDisplay", "DEVPKEY_Device_BusNumber": 0},
    {"PNPDeviceID": r"PCI\VEN_10DE&DEV_26B9\4", "CompatibleID": [r"PCI\VEN_10DE", r"PCI\CC_0302"]}
    | {"Service": "nvlddmkm", "ConfigManagerErrorCode": 43, "DEVPKEY_Device_BusNumber": 9}
    | {"DEVPKEY_Device_DriverVersion": "32.0.15.8088"},
]
# What came after Windows PowerShell 5.1, as the parser and the scripts' words show it.
FIND_NEWER = """
$tokens = $errors = $null
foreach ($file in Get-ChildItem $env:TEST_FOLDER -Filter *.ps1) {
    $tree = [Management.Automation.Language.Parser]::ParseFile($file, [ref]$tokens, [ref]$errors)
    $errors
    $tokens | Where-Object {
        $_.Kind -in 'AndAnd', 'OrOr', 'QuestionMark', 'QuestionQuestion', 'QuestionQuestionEquals',
            'QuestionDot', 'QuestionLBracket', 'Clean' -or
        $_.Text -in '-AsByteStream', '-AsHashtable', '-Parallel', '$IsWindows', '$IsLinux'
    } | ForEach-Object Text
    $tree.FindAll({ $args[0].CommandElements.Count -gt 3 }, $true) |
        Where-Object { $_.GetCommandName() -eq 'Join-Path' } | ForEach-Object { $_.Extent.Text }
}
"""


class Windows:
    def __init__(self, folder):
        self.folder, self.pwsh = folder, ensure_powershell() / "pwsh"
        self.root, self.cd = folder / "Windows", folder / "cd"
        self.logs = self.root / "Setup/pyinfra-kubevirt"
        for made in self.root / "Panther", self.root / "System32/Sysprep", self.cd / "guest-agent":
            made.mkdir(parents=True)
        for name in "virtio-win-gt-x64.msi", "guest-agent/qemu-ga-x86_64.msi":
            (self.cd / name).touch()
        for name in "reg", "msiexec", "powercfg", "icacls", "netsh":
            self.program(folder / f"{name}.exe")
        self.program(folder / "net.exe", "echo user500; echo user1001")
        self.program(folder / "powershell.exe", f'exec {self.pwsh} "$@"')
        (folder / "calls").touch()

    def program(self, path, ending=""):
        path.write_text(f'#!/bin/sh\nprintf "%s\\n" "{path.name} $*" >>"$TEST_CALLS"\n{ending}\n')
        path.chmod(0o755)

    def insert(self, guest):
        for name, content in answers_secret("vms", guest, guest.unattended, None)["data"].items():
            (self.cd / name).write_bytes(b64decode(content))

    def run(self, command, **world):
        world = {"drives": [str(self.cd)], "image_state": COMPLETE, "devices": DEVICES} | world
        (self.folder / "world").write_text(json.dumps(world))
        environment = os.environ | {
            "PATH": f"{self.folder}:{self.pwsh.parent}:{os.environ['PATH']}",
            "DOTNET_ROOT": str(self.pwsh.parents[1] / "lib/dotnet"),
            "HOME": str(self.folder),
            "POWERSHELL_TELEMETRY_OPTOUT": "1",
            "POWERSHELL_UPDATECHECK": "Off",
            "SystemRoot": str(self.root),
            "SystemDrive": "C:",
            "TEST_CALLS": str(self.folder / "calls"),
            "TEST_WORLD": str(self.folder / "world"),
            "TEST_FOLDER": str(world.get("scripts")),
        }
        script = f". '{Path(__file__).with_name('cmdlets.ps1')}'\n{command}"
        words = [self.pwsh, "-NoProfile", "-NonInteractive", "-Command", script]
        done = subprocess.run(words, env=environment, capture_output=True, text=True, timeout=300)
        assert (done.returncode, done.stderr) == (0, ""), list(
            map(Path.read_text, self.logs.glob("*.log"))
        )
        return done.stdout

    def ask(self, script, **world):
        """As the agent would run it."""
        text = b64decode(command_for(f"windows/{script}.ps1")[-1]).decode("utf-16-le")
        return whole_answer(self.run(text, **world))

    def prepare(self):
        self.run(f"& '{self.cd}/pyinfra-kubevirt.ps1' Prepare")

    def finish(self, **world):
        self.run(f"& '{self.logs}/setup.ps1' Finish", **world)
        return SetupStatus.parse(self.ask("status"))

    @property
    def calls(self):
        return (self.folder / "calls").read_text()


@pytest.fixture
def machine(tmp_path):
    return Windows(tmp_path)


def test_the_scripts_parse_and_keep_to_windows_powershell(machine, tmp_path):
    assert machine.run(FIND_NEWER, scripts=str(files("pyinfra_kubevirt.guests.windows"))) == ""
    (tmp_path / "newer.ps1").write_text("$a ?? (Join-Path a b c)")
    assert machine.run(FIND_NEWER, scripts=str(tmp_path)).split("\n") == [
        "??",
        "Join-Path a b c",
        "",
    ]


def test_setup_does_each_step_once_and_reports_the_scripts_that_fail(machine, windows):
    odd = "'<&$x \"Größe\" 密码'"
    scripts = [odd, "exit 7", "Get-Item /absent; 'went on'", "sh -c 'exit 1'; 'after the failures'"]
    machine.insert(windows(scripts=scripts))
    machine.program(machine.cd / "GPUSETUP.EXE", "exit 1")
    cached = machine.root / "Panther/unattend-original.xml"
    cached.write_text("hunter2")
    os.link(cached, blocks := machine.folder / "blocks")
    machine.prepare()
    assert "PreventDeviceEncryption /t REG_DWORD /d 1" in machine.calls
    assert r"Session Manager\Power /v HiberbootEnabled /t REG_DWORD /d 0" in machine.calls
    assert not machine.finish(image_state="IMAGE_STATE_UNDEPLOYABLE").is_done and cached.exists()
    assert not machine.finish(users=[r"CAD\defaultuser0"]).is_done
    assert "setup.ps1 Finish" in machine.calls

    status = machine.finish()
    assert status.is_done and status.failures == (("script-2", "7"), ("script-3", "1"))
    assert not cached.exists() and blocks.read_bytes() == bytes(7)
    assert (machine.logs / "script-1.log").read_text().strip() == odd[1:-1]
    assert "after the failures" in (machine.logs / "script-4.log").read_text()
    assert not list(machine.root.rglob("script-*.ps1"))
    calls = machine.calls
    order = [
        "virtio-win-gt",
        "qemu-ga",
        "standby-timeout-ac 0",
        "7 mtu=1400",
        "Resize-Partition",
        "GPUSETUP.EXE /s",
    ]
    assert sorted(order, key=calls.index) == order
    machine.finish()
    assert ".exe" not in machine.calls.removeprefix(calls)


def test_after_a_reboot_a_script_is_not_run_again_and_an_installer_is(machine, windows):
    machine.insert(windows(scripts=["Restart-Computer"]))
    machine.program(machine.folder / "msiexec.exe", "exit 67")
    machine.prepare()
    with (machine.logs / "status.txt").open("a") as status:
        status.write("ok virtio\nbegan agent\nbegan script-1\n")
    assert machine.finish().failures == (("agent", "67"), ("script-1", "interrupted"))
    assert "powershell.exe -" not in machine.calls and machine.calls.count("qemu-ga") == 3


def test_the_cards_are_listed_without_the_emulated_display(machine):
    (card,) = parse_cards(machine.ask("cards"))
    assert str(card) == "10de:26b9 on nvlddmkm 32.0.15.8088, problem code 43"


def test_sysprep_runs_as_an_administrator_and_its_failure_is_quoted(machine):
    (machine.root / "Panther/unattend.xml").touch()
    assert machine.ask("generalize") == []
    assert "-UserId S-1001 -LogonType S4U" in machine.calls and "/generalize" in machine.calls
    assert not (machine.root / "Panther/unattend.xml").exists()
    (machine.root / "System32/Sysprep/Panther").mkdir()
    (machine.root / "System32/Sysprep/Panther/setuperr.log").write_text("Package X\n")
    assert machine.ask("generalize", task={"State": "Ready"}) == [
        "failed",
        "It ended with 31.",
        "Package X",
    ]
