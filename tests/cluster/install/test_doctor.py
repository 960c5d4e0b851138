"""`fairslice doctor` on installations that are wrong. The lifecycle test runs it on one that is right."""

from dataclasses import replace

import pytest

from hack.cluster.waiting import wait_until
from tests.cluster.explaining import User

pytestmark = [pytest.mark.cluster, pytest.mark.slow]

NOEXEC = "/run/noexec"


@pytest.fixture(scope="module")
def agent(agent_on):
    return agent_on("1x16Gi", config={"enforcement": "observe"})


@pytest.mark.in_full
def test_the_canary_finds_that_limits_do_not_hold_and_leaves_no_pod(cluster, agent):
    troubles, _ = User.administrator(cluster).troubles()
    assert {name: each["verdict"] for name, each in troubles.items()} == {
        "quota": "fail",
        "time-limit": "fail",
    }
    assert "agent.config.enforcement" in troubles["quota"]["fix"]
    # It took no more than its quota, though nothing would have stopped it.
    assert troubles["quota"]["figures"]["allocated_bytes"] == troubles["quota"]["figures"]["quota_bytes"]
    wait_until("only the agent is left", lambda: len(agent.kubectl.list("pods")) == 1)


def test_a_node_is_examined_even_where_the_agent_cannot_start(cluster, agent):
    sandbox = cluster.node.sandbox
    sandbox.run("mount", "--mkdir", "--types=tmpfs", "--options=noexec", "none", NOEXEC)
    wrong = {"stateDir": f"{NOEXEC}/state", "kubeletRoot": "/var/lib/elsewhere"}
    agent.setup = replace(agent.setup, values={"agent": wrong})
    cluster.helm.install(agent.setup.all_values())
    wait_until(
        "the new agent is stuck",
        lambda: (
            [each["status"]["phase"] for each in agent.kubectl.list("pods") if each["spec"].get("nodeName")]
            == ["Pending"]
        ),
    )

    troubles, _ = User.administrator(cluster).troubles()
    assert {name for name, each in troubles.items() if each["verdict"] == "fail"} == {
        "agents",
        "agent",
        "state-folder",
        "kubelet",
        "injection",  # the agent has not made its simulated driver
    }
    assert troubles["kubelet"]["fix"] == "Set agent.kubeletRoot to /var/lib/kubelet."
    assert "noexec" in troubles["state-folder"]["summary"]
