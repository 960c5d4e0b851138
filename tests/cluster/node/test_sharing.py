"""Three busy pods share one GPU, and go on sharing it whatever happens around them."""

import json

import pytest

from hack.cluster.agent import SLICES
from hack.cluster.waiting import wait_until
from tests.cluster.observe import Ledger, assert_metric_becomes, metric, samples
from tests.cluster.pods import (
    CONTEXT_MIB,
    MIB,
    PROGRAM,
    SLICE_MIB,
    container,
    filled,
    fresh_namespace,
    pod,
    statuses,
)

pytestmark = pytest.mark.cluster

SHARES = {"small": 0.1, "medium": 0.2, "large": 0.4}
# Out of proportion to the shares: a split by memory, which is the default, must not pass for 1:2:4.
SIZES = {"small": 18, "medium": 14, "large": 26}
HELD_MIB = 1024
USED_MIB = HELD_MIB + CONTEXT_MIB

OWN_LIBRARY = "libz.so.1"


@pytest.fixture(scope="module")
def trio(cluster, agent):
    with fresh_namespace(cluster) as namespace:
        namespace.start(
            *(
                pod(
                    name, container(SIZES[name], f"hold={HELD_MIB} spin"), settings={"time-share": str(share)}
                )
                for name, share in SHARES.items()
            )
        )
        for name in SHARES:
            namespace.report(name)
        yield namespace


@pytest.fixture
def ledger(agent, trio):
    """Also checks afterwards that the same three containers run. One that met a CUDA error has ended."""
    before = trio.container_ids()
    assert before.keys() == SHARES.keys()
    yield Ledger(agent, trio)
    assert trio.container_ids() == before


def agent_status(agent):
    return statuses(agent.pod())["agent"]


def assert_a_new_pod_gets_its_quota(namespace):
    namespace.start(pod("new", container(4, "fill")))
    assert namespace.report("new") == filled(4)


def test_the_node_offers_each_cards_memory_less_the_drivers_reserve(agent):
    # An earlier test's memory may still be withheld.
    wait_until("it offers them all", lambda: agent.offered_slices() == 63 + 95)


def test_shares_of_one_two_and_four_tenths_split_the_time_1_2_4(ledger):
    ledger.assert_split(SHARES)


def test_a_fourth_pod_is_refused_at_its_quota_and_the_others_notice_nothing(agent, ledger, namespace):
    namespace.start(pod("greedy", container(4, "wait")))

    for wrapper in [(), ("env", "-i"), ("env", f"LD_PRELOAD={OWN_LIBRARY}")]:
        assert namespace.execute("greedy", *wrapper, *PROGRAM, "fill") == filled(4), wrapper

    on_the_trios_card = ledger.machine.snapshot(0).processes
    assert 4 * SLICE_MIB * MIB in [process.peak_memory_bytes for process in on_the_trios_card]
    assert ledger.memory_mib() == dict.fromkeys(SHARES, USED_MIB)
    ledger.assert_split(SHARES)


def test_a_scrape_shows_each_pod_under_its_own_name(agent, trio, ledger):
    quotas = {name: slices * SLICE_MIB * MIB for name, slices in SIZES.items()}
    assert_metric_becomes(agent, trio, "memory_limit_bytes", quotas)
    assert_metric_becomes(agent, trio, "memory_used_bytes", dict.fromkeys(SHARES, USED_MIB * MIB))
    assert_metric_becomes(agent, trio, "memory_refusals_total", dict.fromkeys(SHARES, 0))
    assert_metric_becomes(agent, trio, "time_share_ratio", SHARES)

    for sample in samples(agent, trio, "gpu_seconds_total"):
        assert (sample.labels["pool"], sample.labels["gpu"]) == ("default", ledger.machine.uuids[0])


def test_the_time_that_a_scrape_charges_agrees_with_the_gpus_ledger(agent, trio, ledger):
    ledger.assert_split(SHARES)

    first = metric(agent, trio, "gpu_seconds_total")
    real = ledger.time_parts(window_s=5)
    last = metric(agent, trio, "gpu_seconds_total")

    charged = {name: last[name] - first[name] for name in SHARES}
    for name in SHARES:
        assert charged[name] / sum(charged.values()) == pytest.approx(real[name] / real.total(), abs=0.07)


def test_after_a_kubelet_restart_the_slices_are_back_and_the_pods_still_run(
    cluster, agent, ledger, namespace
):
    cluster.node.stop_kubelet()
    # Otherwise the old count would look like the new kubelet's.
    nothing = json.dumps({"status": {"allocatable": {SLICES: "0"}}})
    cluster.kubectl("patch", "node", cluster.node.name, "--subresource=status", f"--patch={nothing}")
    cluster.node.start_kubelet()

    wait_until("the slices are back", lambda: agent.offered_slices() == 63 + 95)
    assert_a_new_pod_gets_its_quota(namespace)
    ledger.assert_split(SHARES)


def test_a_killed_agent_is_replaced_by_one_that_carries_on(cluster, agent, ledger, namespace):
    restarts = agent_status(agent)["restartCount"]

    cluster.node.signal_container(agent_status(agent)["containerID"], "SIGKILL")

    wait_until("the kubelet restarts it", lambda: agent_status(agent)["restartCount"] > restarts)
    agent.wait_until_serving()
    ledger.assert_split(SHARES)
    assert_a_new_pod_gets_its_quota(namespace)


def test_pods_keep_their_quotas_without_an_agent_and_get_their_shares_from_the_next(
    agent, trio, ledger, namespace
):
    agent.stop()
    try:
        assert trio.execute("medium", *PROGRAM, "fill") == filled(SIZES["medium"], others_mib=USED_MIB)
        ledger.assert_split(dict.fromkeys(SHARES, 1 / 3))
    finally:
        agent.install(agent.setup)

    ledger.assert_split(SHARES)
    assert_metric_becomes(agent, trio, "memory_used_bytes", dict.fromkeys(SHARES, USED_MIB * MIB))
    assert_a_new_pod_gets_its_quota(namespace)


def test_the_agent_stops_cleanly_on_sigterm(cluster, agent, ledger):
    container_id = agent_status(agent)["containerID"]

    def its_end():
        status = agent_status(agent)
        ends = (status[when].get("terminated", {}) for when in ("state", "lastState"))
        return next((end for end in ends if end.get("containerID") == container_id), None)

    cluster.node.signal_container(container_id, "SIGTERM")

    assert wait_until("the agent has ended", its_end)["exitCode"] == 0
    agent.wait_until_serving()
    ledger.assert_split(SHARES)
