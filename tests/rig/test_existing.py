from tests.rig.expect import *
from tests.rig.remote import Remote


def test_a(rig):
    succeeded(Remote(rig).pyinfra("deploys/s03_storage.py"))
    assert rig.hosts[0].commands() == []
    quiet(rig, "deploys/s03_storage.py")
