"""Many pods at once, and the largest nodes. These bring cards of their own."""

from itertools import cycle

import pytest

from hack.cluster.waiting import wait_until
from tests.cluster.observe import Ledger, assert_metric_becomes, samples
from tests.cluster.pods import MIB, SLICE_MIB, container, filled, pod, statuses

pytestmark = [pytest.mark.cluster, pytest.mark.slow]


@pytest.mark.alone
@pytest.mark.in_full
def test_fifty_pods_created_at_once_each_get_their_own_quota_settings_and_card(agent_on, namespace):
    agent = agent_on("8x16Gi")
    namespace.kubectl.apply(pod("crashing", container(4, "fill crash"), restartPolicy="Always"))
    # Pods of one size have limits too far apart to be mistaken, and a full card's add up to less than 1.
    names = [f"pod-{number}" for number in range(50)]
    sizes = dict(zip(names, cycle([4, 4, 6, 8, 10])))
    limits = dict(zip(names, cycle([0.01, 0.03, 0.09])))

    namespace.start(
        *(
            pod(name, container(sizes[name], "fill spin"), settings={"time-limit": str(limits[name])})
            for name in names
        ),
        timeout_s=180,
    )

    assert {name: namespace.report(name) for name in names} == {name: filled(sizes[name]) for name in names}
    ledger = Ledger(agent, namespace)
    # Measured from 0.003 below a limit to 0.001 above it; under load, to 0.005 below.
    ledger.assert_limits(limits, within=0.004, window_s=8, settle_window_s=8)

    real = {
        name: (uuid, used_mib * MIB)
        for gpu, uuid in enumerate(ledger.machine.uuids)
        for name, used_mib in ledger.memory_mib(gpu).items()
    }
    scraped = {
        s.labels["pod"]: (s.labels["gpu"], s.value) for s in samples(agent, namespace, "memory_limit_bytes")
    }
    assert {name: scraped[name] for name in names} == {name: real[name] for name in names}

    def restarts():
        return statuses(namespace.kubectl.get("pod", "crashing"))["main"]["restartCount"]

    wait_until("the crashing pod has restarted", restarts)
    assert namespace.report("crashing") == filled(4)


@pytest.mark.parametrize(("count", "size_gib"), [(8, 141), (16, 288)])
@pytest.mark.in_full
def test_a_large_node_offers_all_its_slices_and_names_every_pod_when_fully_booked(
    agent_on, namespace, count, size_gib, in_full
):
    if count == 8 and not in_full:
        pytest.skip("the larger node shows the same: use --in-full")
    agent = agent_on(f"{count}x{size_gib}Gi")
    card_slices = size_gib * 4 - 1
    assert agent.offered_slices() == count * card_slices

    # No card has room for two large pods, so each is left with room for exactly one small one.
    large = {f"large-{number}": card_slices - 4 for number in range(count)}
    small = {f"small-{number}": 4 for number in range(count)}
    for sizes in (large, small):
        namespace.start(*(pod(name, container(slices, "fill wait")) for name, slices in sizes.items()))

    for name, slices in (large | small).items():
        assert namespace.report(name) == filled(slices)
    ledger = Ledger(agent, namespace)
    assert [sum(ledger.memory_mib(gpu).values()) for gpu in range(count)] == [card_slices * SLICE_MIB] * count
    quotas = {name: slices * SLICE_MIB * MIB for name, slices in (large | small).items()}
    assert_metric_becomes(agent, namespace, "memory_limit_bytes", quotas)
