"""The warning that a minor of Kubernetes is near its end."""

from datetime import date

import pytest

from pyinfra_kubevirt.cluster.support import END_OF_SUPPORT, support_lasts
from pyinfra_kubevirt.settings import Settings


@pytest.mark.parametrize(
    ("versions", "today", "said"),
    [
        (["v1.35.10"], "2026-11-29", None),
        (["v1.35.10"], "2026-11-30", "1.35 end on 2027-02-28"),
        (["v1.35.10"], "2027-02-28", "1.35 end on 2027-02-28"),
        (["v1.35.10"], "2027-03-01", "1.35 ended on 2027-02-28"),
        (["v1.37.3", "v1.34.3+dirty"], "2027-01-01", "1.34 ended on 2026-10-27"),
        (["v1.29.0"], "2027-01-01", "1.29 ended"),
        (["v1.99.0"], "2040-01-01", None),
        (["", "nonsense"], "2027-01-01", None),
    ],
)
def test_the_oldest_node_decides(versions, today, said):
    nodes = [{"status": {"nodeInfo": {"kubeletVersion": each}}} for each in versions]
    found = list(support_lasts(nodes, date.fromisoformat(today)))
    assert [each.problem.partition("Kubernetes ")[2] for each in found] == [said] * bool(said)
    assert not any(each.is_error for each in found)


def test_the_default_version_has_a_date():
    assert int(Settings().kubernetes_version.split(".")[1]) in END_OF_SUPPORT
