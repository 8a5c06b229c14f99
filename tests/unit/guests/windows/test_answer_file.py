"""The answer file, read back with an XML parser."""

from base64 import b64decode
from xml.etree import ElementTree

from hypothesis import given, settings
from hypothesis import strategies as st

from pyinfra_kubevirt.guests.windows.answer_file import answer_file, answers_secret

KEY = "ABCDE-12345-ABCDE-12345-ABCDE"
SCRIPTS = st.characters(exclude_categories=["Cc", "Cs", "Cn", "Zs", "Zl", "Zp"])


def parsed(guest, edition, **options):
    root = ElementTree.fromstring(answer_file(guest, guest.unattended, edition, **options).encode())
    for element in root.iter():
        element.tag = element.tag.removeprefix("{urn:schemas-microsoft-com:unattend}")
    return root


def setting(root, in_pass, component, path):
    found = f"settings[@pass='{in_pass}']/component[@name='Microsoft-Windows-{component}']/{path}"
    return root.findtext(found)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(
    st.text(SCRIPTS.filter(lambda c: c not in '"/\\[]:;|=,+*?<>%@.'), max_size=6),
    st.text(SCRIPTS | st.sampled_from("\"'<>&$`% \\"), min_size=1, max_size=40),
)
def test_a_name_and_a_password_arrive_as_they_were_typed(windows, edition, name, password):
    root = parsed(windows(user=f"&'${name}", password=password), edition(kind="Server"))
    assert root.findtext(".//LocalAccount/Name") == f"&'${name}"
    for element in "Password", "AdministratorPassword":
        hidden = b64decode(root.findtext(f".//{element}/Value"))
        assert hidden.decode("utf-16-le") == password + element


def test_it_follows_the_settings_and_the_iso(windows, edition):
    own = {"name": "a-long-name-of-a-guest", "timezone": "Europe/Paris", "virtio": True}
    root = parsed(windows(own, keyboard="fr-ch", product_key=KEY.lower()), edition())
    assert setting(root, "windowsPE", "Setup", "/MetaData/Value") == "6"
    assert root.findtext(".//PathAndCredentials/Path") == r"E:\viostor\w11\amd64"
    assert {each.text for each in root.iter("UILanguage")} == {"de-DE"}
    assert {each.text for each in root.iter("InputLocale")} == {"fr-CH"}
    values = ("ComputerName", "TimeZone", "ProductKey")
    assert [setting(root, "specialize", "Shell-Setup", each) for each in values] == [
        *("a-long-name-of", "Romance Standard Time", KEY)
    ]


def test_rdp_is_on_with_nla_and_nothing_logs_on_by_itself_or_turns_uac_off(windows, edition):
    root = parsed(windows(), edition())
    assert root.findtext(".//fDenyTSConnections") == "false"
    assert root.findtext(".//UserAuthentication") == "1"
    assert not {"AutoLogon", "EnableLUA", "AdministratorPassword"} & {e.tag for e in root.iter()}
    assert 0 < len(root.findtext(".//RunSynchronousCommand/Path")) <= 259


def test_a_generalized_disk_is_never_partitioned(windows):
    guest = windows({"image_remote_path": "/srv/template.qcow2"}, scripts=["'ü'"])
    assert [each.get("pass") for each in parsed(guest, None)] == ["specialize", "oobeSystem"]
    files = answers_secret("vms", guest, guest.unattended, None)["data"]
    assert files["unattend.xml"] == files["autounattend.xml"]
    assert b64decode(files["script-1.ps1"]) == "'ü'".encode("utf-8-sig")


def test_the_file_for_review_differs_only_in_its_secrets(windows, edition):
    guest, server = windows(product_key=KEY), edition(kind="Server")
    pairs = zip(
        parsed(guest, server).iter(), parsed(guest, server, masked=True).iter(), strict=True
    )
    masked = [(real.tag, shown.text) for real, shown in pairs if real.text != shown.text]
    assert masked == [(tag, "********") for tag in ("ProductKey", "Value", "Value")]
