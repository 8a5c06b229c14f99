"""The answer file of an unattended install, and the Secret that becomes its CD."""

from base64 import b64encode
from collections.abc import Mapping, Sequence
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from pydantic import SecretStr

from pyinfra_kubevirt.guests.agent_commands import script_text
from pyinfra_kubevirt.guests.windows.editions import Edition
from pyinfra_kubevirt.objects import Object, Ref
from pyinfra_kubevirt.objects.secrets import secret
from pyinfra_kubevirt.settings.guests import Guest
from pyinfra_kubevirt.settings.unattended import Unattended, computer_name, windows_zone

Tree = Mapping[str, "str | int | Tree | Sequence[Tree] | None"]
"""Elements by name. A sequence is a list of entries, None is left out, and `@` is an attribute."""

MASK = "********"
FROM_ISO = "(read from the ISO)"
_SETUP_SCRIPT = "pyinfra-kubevirt.ps1"
# Windows PowerShell reads a file with no byte order mark in the system's code page.
_BOM = "\ufeff"
_COMPONENT = {
    "processorArchitecture": "amd64",
    "publicKeyToken": "31bf3856ad364e35",
    "language": "neutral",
    "versionScope": "nonSxS",
}
_RECOVERY_TYPE = "de94bba4-06d1-4d40-a16a-bfd50179d6ac"
# The firewall's group for Remote Desktop, by a name that is the same in every language.
_RDP_RULES = "@FirewallAPI.dll,-28752"
_RUN_SETUP_SCRIPT = (
    f'cmd.exe /d /c "for %d in (D E F G H I J) do if exist %d:\\{_SETUP_SCRIPT} powershell.exe '
    f'-NoProfile -NonInteractive -ExecutionPolicy Bypass -File %d:\\{_SETUP_SCRIPT} Prepare"'
)


def answers_ref(namespace: str, guest: Guest) -> Ref:
    return Ref("v1", "Secret", f"{guest.name}-sysprep", namespace)


def answers_secret(
    namespace: str, guest: Guest, wanted: Unattended, edition: Edition | None
) -> Object:
    """Return the Secret whose keys become the files on the answer CD."""
    # Windows Setup on a CD looks for the first name, and a generalized disk for the second.
    names = ["autounattend.xml", *["unattend.xml"] * (edition is None)]
    files = dict.fromkeys(names, answer_file(guest, wanted, edition))
    files[_SETUP_SCRIPT] = _BOM + script_text("windows/setup.ps1")
    for number, script in enumerate(wanted.scripts, 1):
        files[f"script-{number}.ps1"] = _BOM + script.get_secret_value()
    return secret(answers_ref(namespace, guest), files)


def answer_file(
    guest: Guest, wanted: Unattended, edition: Edition | None, *, masked: bool = False
) -> str:
    """Return the XML. `edition` is None for a generalized disk, which has no disk to partition."""
    language = edition.languages[0] if edition else _as_windows_writes(wanted.language or "en-US")
    locales = {
        "InputLocale": _as_windows_writes(wanted.keyboard or language),
        "SystemLocale": language,
        "UILanguage": language,
        "UserLocale": language,
    }
    passes = {
        "windowsPE": _windows_pe(guest, edition, locales) if edition else {},
        "specialize": _specialize(guest, wanted, masked),
        "oobeSystem": {
            "Microsoft-Windows-International-Core": locales,
            "Microsoft-Windows-Shell-Setup": _first_boot(guest, wanted, edition, masked),
        },
    }
    root = Element("unattend", xmlns="urn:schemas-microsoft-com:unattend")
    root.set("xmlns:wcm", "http://schemas.microsoft.com/WMIConfig/2002/State")
    for name, components in passes.items():
        if components:
            settings = SubElement(root, "settings", {"pass": name})
            for component, tree in components.items():
                _fill(SubElement(settings, "component", {"name": component, **_COMPONENT}), tree)
    indent(root)
    return tostring(root, "utf-8", xml_declaration=True).decode() + "\n"  # type: ignore[no-any-return]


def _fill(parent: Element, tree: Tree) -> None:
    for name, value in tree.items():
        if name.startswith("@"):
            parent.set(name[1:], str(value))
        elif isinstance(value, str | int):
            SubElement(parent, name).text = str(value)
        elif isinstance(value, Mapping):
            _fill(SubElement(parent, name), value)
        else:
            for entry in value or ():
                _fill(SubElement(parent, name, {"wcm:action": "add"}), entry)


def _as_windows_writes(tag: str) -> str:
    """Give a language's parts their usual case, as in sr-Latn-RS."""
    first, *others = tag.split("-")
    return "-".join([first.lower(), *(p.upper() if len(p) == 2 else p.title() for p in others)])


def _windows_pe(guest: Guest, edition: Edition, locales: Tree) -> dict[str, Tree]:
    image: Tree = {
        "InstallFrom": {"MetaData": [{"Key": "/IMAGE/INDEX", "Value": edition.index or FROM_ISO}]},
        "InstallTo": {"DiskID": 0, "PartitionID": 4},
    }
    components: dict[str, Tree] = {
        "Microsoft-Windows-International-Core-WinPE": {
            "SetupUILanguage": {"UILanguage": edition.languages[0]},
            **locales,
        },
        "Microsoft-Windows-Setup": {
            "DiskConfiguration": {"Disk": [_system_disk()]},
            "ImageInstall": {"OSImage": image},
            "UserData": {
                "AcceptEula": "true",
                # An empty key keeps Setup from asking for one. The user's key comes later, since
                # a volume licence's key is not valid in this pass.
                "ProductKey": {"Key": None if edition.is_evaluation else "", "WillShowUI": "Never"},
            },
        },
    }
    if guest.virtio:
        # A blank disk gets no letter, so the install CD is D: and the drivers' CD is E:.
        path: Tree = {"@wcm:keyValue": 1, "Path": f"E:\\viostor\\{edition.virtio_folder}\\amd64"}
        drivers: Tree = {"DriverPaths": {"PathAndCredentials": [path]}}
        components["Microsoft-Windows-PnpCustomizationsWinPE"] = drivers
    return components


def _system_disk() -> Tree:
    """Disk 0 is the only disk that the VM has. Windows comes last on it, so that C: can grow."""
    created: list[Tree] = [
        {"Type": "Primary", "Size": 1024},
        {"Type": "EFI", "Size": 300},
        {"Type": "MSR", "Size": 16},
        {"Type": "Primary", "Extend": "true"},
    ]
    formatted: list[Tree] = [
        {"PartitionID": 1, "Label": "Recovery", "Format": "NTFS", "TypeID": _RECOVERY_TYPE},
        {"PartitionID": 2, "Label": "System", "Format": "FAT32"},
        {"PartitionID": 4, "Label": "Windows", "Format": "NTFS", "Letter": "C"},
    ]
    return {
        "DiskID": 0,
        "WillWipeDisk": "true",
        "CreatePartitions": {"CreatePartition": _in_order(created)},
        "ModifyPartitions": {"ModifyPartition": _in_order(formatted)},
    }


def _in_order(entries: Sequence[Tree]) -> list[Tree]:
    return [{"Order": number, **entry} for number, entry in enumerate(entries, 1)]


def _specialize(guest: Guest, wanted: Unattended, masked: bool) -> dict[str, Tree]:
    key = wanted.product_key and (MASK if masked else wanted.product_key.get_secret_value())
    rdp = {"@wcm:keyValue": "rdp", "Active": "true", "Group": _RDP_RULES, "Profile": "all"}
    return {
        "Microsoft-Windows-Shell-Setup": {
            "ComputerName": computer_name(guest.name),
            "ProductKey": key or None,
            "TimeZone": windows_zone(guest.timezone),
        },
        "Microsoft-Windows-TerminalServices-LocalSessionManager": {"fDenyTSConnections": "false"},
        "Microsoft-Windows-TerminalServices-RDP-WinStationExtensions": {"UserAuthentication": 1},
        "Networking-MPSSVC-Svc": {"FirewallGroups": {"FirewallGroup": [rdp]}},
        "Microsoft-Windows-Deployment": {
            "RunSynchronous": {"RunSynchronousCommand": _in_order([{"Path": _RUN_SETUP_SCRIPT}])}
        },
    }


def _first_boot(guest: Guest, wanted: Unattended, edition: Edition | None, masked: bool) -> Tree:
    def hidden(password: SecretStr, element: str) -> Tree:
        # This hides nothing, but it carries every character through Setup unchanged.
        encoded = b64encode(f"{password.get_secret_value()}{element}".encode("utf-16-le"))
        return {"Value": MASK if masked else encoded.decode(), "PlainText": "false"}

    account: Tree = {
        "Name": wanted.user,
        "Group": "Administrators",
        "Password": hidden(wanted.password, "Password"),
    }
    # Server waits for this password. A generalized disk may hold a Server.
    may_be_server = edition is None or edition.is_server
    administrator = hidden(wanted.password, "AdministratorPassword") if may_be_server else None
    screens = ("EULAPage", "OEMRegistrationScreen", "OnlineAccountScreens", "WirelessSetupInOOBE")
    return {
        "OOBE": {
            **{f"Hide{screen}": "true" for screen in screens},
            "HideLocalAccountScreen": "true" if may_be_server else None,
            "ProtectYourPC": 3,
        },
        "UserAccounts": {
            "AdministratorPassword": administrator,
            "LocalAccounts": {"LocalAccount": [account]},
        },
        "TimeZone": windows_zone(guest.timezone),
    }
