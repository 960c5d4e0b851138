"""Claims with the stock scheduler and no controller."""

import json

import pytest

from hack.cluster.agent import Setup
from hack.cluster.waiting import wait_until
from tests.cluster.claims import DRIVER, booked, claim, claiming, request, template
from tests.cluster.explaining import User
from tests.cluster.observe import Ledger, assert_metric_becomes
from tests.cluster.pods import PROGRAM, container, filled, pod, statuses
from tests.cluster.restarts import restart_kubelet

pytestmark = [pytest.mark.cluster, pytest.mark.slow]

CARDS = "2x16Gi/2"


@pytest.fixture
def agent(agent_on):
    return agent_on(CARDS, config={"api": "dra"})


def test_the_scheduler_fills_every_gpu_and_a_claim_of_too_much_is_refused_on_the_node(
    cluster, agent, namespace
):
    constraints = [{"distinctAttribute": f"{DRIVER}/uuid"}, {"matchAttribute": f"{DRIVER}/nvlinkGroup"}]
    namespace.kubectl.apply(
        claim("pair", request("a", memory="1Gi"), request("b", memory="1Gi"), constraints=constraints),
        template("most", request(memory="12000Mi", time="900"), parameters={"timeLimit": "0.95"}),
        claim("forged", request(memory="8Gi")),
    )
    two = claiming(
        pod("two", container(0, "describe wait"), container(0, "wait", name="helper")),
        "pair",
        key="resourceClaimName",
    )
    namespace.start(two, *(claiming(pod(name, container(0, "fill wait")), "most") for name in ("p", "q")))

    assert [namespace.report("p"), namespace.report("q"), namespace.report("two")["devices"]] == [
        filled(47),
        filled(47),
        2,
    ]
    assert_metric_becomes(agent, namespace, "time_share_ratio", {"p": 0.9, "q": 0.9, "two": 2 * 4 / 63})

    def health():  # Kubernetes 1.34 shows it only if the claim has the name of the pod's entry
        found = statuses(namespace.kubectl.get("pod", "two"))["main"].get("allocatedResourcesStatus", ())
        return {each["health"] for entry in found for each in entry.get("resources", ())}

    wait_until("its GPUs' health shows", lambda: health() == {"Healthy"}, 20)

    result = {
        "request": "gpu",
        "driver": DRIVER,
        "pool": agent.node.name,
        "device": booked(namespace.kubectl)["p"][0][0],
    }
    result |= {
        "consumedCapacity": {"memory": "8Gi", "time": "0"},
        "shareID": "3f2c1f0e-6f0b-4c55-9d0e-1b2a3c4d5e6f",
    }
    status = {"status": {"allocation": {"devices": {"results": [result]}}}}
    namespace.kubectl(
        "patch",
        "resourceclaim",
        "forged",
        "--subresource=status",
        "--type=merge",
        f"--patch={json.dumps(status)}",
    )
    namespace.kubectl.apply(claiming(pod("greedy", container(0, "wait")), "forged", key="resourceClaimName"))
    namespace.warning("greedy", "fairslice refuses claim forged", "books 8Gi", "only 3Gi is free")
    (event,) = User.viewer(cluster, namespace).is_told("greedy", "NotRunning")["events"]
    assert "only 3Gi is free" in event["message"]


@pytest.mark.in_full
def test_a_node_changes_its_api_twice_and_no_running_pod_notices(cluster, agent_on, namespace):
    def change(**config):
        agent.install(Setup(CARDS, config=config))

    agent = agent_on(CARDS)
    namespace.kubectl.apply(template("small", request(memory="1Gi")))
    namespace.start(pod("old", container(4, "hold=256 spin"), settings={"time-limit": "0.3"}))
    change(api="dra")
    wait_until(
        "one GPU has changed over", lambda: (len(agent.offered_devices()), agent.offered_slices()) == (1, 4)
    )
    namespace.start(
        claiming(pod("new", container(0, "hold=256 spin"), settings={"time-limit": "0.5"}), "small")
    )
    ids = namespace.container_ids()
    restart_kubelet(cluster)
    change()
    wait_until("it has changed back", lambda: (agent.offered_devices(), agent.offered_slices()) == ([], 63))

    Ledger(agent, namespace).assert_limits({"old": 0.3, "new": 0.5})
    assert namespace.container_ids() == ids
    assert namespace.execute("new", *PROGRAM, "fill") == filled(4, others_mib=556)
    namespace.delete("new")
    wait_until("both GPUs have slices", lambda: agent.offered_slices() == 126)
