"""The chart's defaults where a node has no GPU, and its life under GitOps."""

import pytest

from hack.cluster import helm
from hack.cluster.agent import Agent
from hack.cluster.waiting import wait_until
from tests.cluster.explaining import User
from tests.cluster.pods import container, filled, pod
from tests.core.pools.objects import pool

pytestmark = [pytest.mark.cluster, pytest.mark.slow]


@pytest.fixture
def agent(cluster, installer, second_node):
    """Only the first node has GPUs."""
    installer.remove()
    (agent := Agent(cluster)).install_driver("2x16Gi")
    cluster.kubectl("label", "node", agent.node.name, "pool=Large_GPUs")
    yield agent
    cluster.kubectl("label", "node", agent.node.name, "pool-")
    installer.remove()


@pytest.mark.timeout(600)
@pytest.mark.in_full
def test_it_installs_upgrades_by_group_and_keeps_the_pools_for_the_next_release(
    cluster, agent, second_node, namespace
):
    cluster.helm.install({}, "--wait")
    cluster.kubectl.apply(pool("kept", namespaces=[namespace.name], guarantee=1))
    wait_until("the first node offers", lambda: agent.offered_slices() == 126)
    idle = User.administrator(cluster).ask("doctor", f"--node={second_node.name}")["findings"]
    assert [each["summary"] for each in idle if each["node"]] == [
        "It is ready, and idles, as the node has no GPU."
    ]
    assert not cluster.kubectl.list(
        "events", "--field-selector=reason=GPUDriverMissing,involvedObject.name=node-2"
    )

    groups = {"Large_GPUs": {"config": {"gpus": {"exclude": [0]}}}}
    cluster.helm.install({"agent": {"groupLabel": "pool", "groups": groups}}, "--wait")
    wait_until("its group's settings hold", lambda: agent.offered_slices() == 63)
    owners = {
        each.node.name: each.pod()["metadata"]["ownerReferences"][0]["name"]
        for each in (agent, agent.on(second_node))
    }
    assert owners == {"node-1": "fairslice-agent-large-gpus", "node-2": "fairslice-agent"}
    agent.wait_for_controller()
    namespace.start(pod("p", container(4, "fill wait")))
    assert namespace.report("p") == filled(4)
    assert agent.machine().snapshot(0).used_bytes == 0
    namespace.delete()

    agent.kubectl("annotate", "configmap", "fairslice-profiles", "from=before")
    cluster.helm("uninstall", helm.RELEASE, "--wait")
    cluster.helm.install({})
    assert cluster.kubectl.get("pool", "kept")["spec"]["guarantee"] == 1
    assert agent.kubectl.get("configmap", "fairslice-profiles")["metadata"]["annotations"]["from"] == "before"
