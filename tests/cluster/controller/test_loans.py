"""A loan between restricted pods, with the chart's defaults but for `elastic.gpus`."""

import pytest

from hack.cluster.sandbox import CommandError
from hack.cluster.waiting import wait_until
from tests.cluster.explaining import User
from tests.cluster.pods import container, pod

pytestmark = [pytest.mark.cluster, pytest.mark.slow, pytest.mark.in_full]


def test_a_borrower_sleeps_for_a_new_pod_and_wakes_when_that_has_gone(cluster, agent_on, namespace):
    agent_on("1x8Gi", by_operator=True, mode="controller", config={"elastic": {"gpus": "all"}})
    main = container(8, "hold=5000 rest hold=2 wait")
    borrower = pod("borrower", main, settings={"gpu-memory-limit": "6Gi"})
    with pytest.raises(CommandError, match="request more `memory`"):
        namespace.kubectl.apply(borrower)
    main["resources"] |= {
        "requests": {"memory": "7Gi"},
        "limits": main["resources"]["limits"] | {"memory": "7Gi"},
    }
    namespace.start(borrower)
    assert namespace.report("borrower") == {"held_mib": 5000}

    namespace.start(pod("owner", container(20, "hold=4500 wait")))
    assert namespace.report("owner") == {"held_mib": 4500}
    user = User.viewer(cluster, namespace)
    wait_until(
        "explain says that it sleeps",
        lambda: "Suspended" in [each["name"] for each in user.ask("explain", "borrower")["causes"]],
    )

    namespace.kubectl("exec", "borrower", "--", "sh", "-c", "kill -USR1 1")
    namespace.delete("owner")
    assert namespace.report("borrower", number=1) == {"held_mib": 2}
