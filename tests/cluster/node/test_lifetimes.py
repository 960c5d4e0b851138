"""A tenant lasts as long as its pod: through its container's restarts, and no longer."""

import pytest

from hack.cluster.waiting import wait_until
from tests.cluster.observe import Ledger, assert_metric_becomes, metric
from tests.cluster.pods import MIB, SLICE_MIB, container, filled, pod

pytestmark = [pytest.mark.cluster, pytest.mark.usefixtures("agent")]


def test_a_tenant_is_released_when_its_pod_completes_or_is_deleted(cluster, agent, namespace):
    def tenants():
        return set((agent.state_dir / "tenants").iterdir())

    earlier = tenants()
    namespace.start(*(pod(name, container(4, "fill wait")) for name in ("completes", "deleted", "stays")))
    wait_until(
        "all three are in the metrics", lambda: len(metric(agent, namespace, "memory_limit_bytes")) == 3
    )
    ours = tenants() - earlier
    assert len(ours) == 3

    cluster.node.signal_container(namespace.container_ids()["completes"], "SIGTERM")
    namespace.delete("deleted")

    wait_until("one tenant is left", lambda: len(ours & tenants()) == 1)
    assert_metric_becomes(agent, namespace, "memory_limit_bytes", {"stays": 4 * SLICE_MIB * MIB})


def test_a_killed_container_comes_back_with_its_whole_quota_and_its_limit(cluster, agent, namespace):
    settings = {"time-limit": "0.3"}
    namespace.start(pod("server", container(4, "fill spin"), settings=settings, restartPolicy="Always"))
    assert namespace.report("server") == filled(4)
    first = namespace.container_ids()["server"]

    cluster.node.signal_container(first, "SIGKILL")

    assert namespace.report("server", number=1) == filled(4)
    wait_until("its status shows it", lambda: namespace.container_ids().get("server", first) != first)
    Ledger(agent, namespace).assert_limits({"server": 0.3})


def test_a_pod_made_again_under_the_same_name_inherits_nothing(agent, namespace):
    for settings, part in [({"time-limit": "0.2"}, 0.2), ({}, 1)]:
        namespace.start(pod("member-0", container(4, "fill spin"), settings=settings))

        Ledger(agent, namespace).assert_limits({"member-0": part})
        assert_metric_becomes(agent, namespace, "time_limit_ratio", {"member-0": part})
        namespace.delete("member-0")
