"""Which card a pod gets, and what it gets of it."""

import pytest

from hack.cluster.waiting import wait_until
from tests.cluster.observe import Ledger, assert_metric_becomes, samples
from tests.cluster.pods import CONTEXT_MIB, MIB, PROGRAM, SLICE_MIB, container, filled, pod

pytestmark = [pytest.mark.cluster, pytest.mark.usefixtures("agent")]


def test_on_each_card_a_small_pod_stops_at_its_quota_and_its_neighbours_get_all_theirs(agent, namespace):
    for gpu, slices in enumerate([63, 95]):
        # The third pod books the rest of the card, which sends the next round to the next one.
        sizes = {f"small-{gpu}": 8, f"neighbour-{gpu}": 24, f"rest-{gpu}": slices - 32}
        for name, size in sizes.items():
            namespace.start(pod(name, container(size, "fill wait")))
            assert namespace.report(name) == filled(size)

        expected_mib = {name: size * SLICE_MIB for name, size in sizes.items()}
        assert Ledger(agent, namespace).memory_mib(gpu) == expected_mib


def test_a_pod_whose_slices_could_only_come_from_two_gpus_is_refused_with_the_cause(namespace):
    namespace.kubectl.apply(pod("wide", container(100, "fill")))

    wait_until("it fails", lambda: namespace.kubectl.get("pod", "wide")["status"]["phase"] == "Failed")
    message = namespace.kubectl.get("pod", "wide")["status"]["message"]
    assert "100 slices" in message
    assert "one GPU" in message


def test_a_pod_may_have_two_gpus_if_it_takes_them_whole(agent, namespace):
    namespace.start(pod("both", container(63 + 95, "wait")))

    quotas = wait_until("it is in the metrics", lambda: samples(agent, namespace, "memory_limit_bytes"))
    slices_by_gpu = {sample.labels["gpu"]: sample.value / MIB / SLICE_MIB for sample in quotas}
    assert slices_by_gpu == dict(zip(Ledger(agent, namespace).machine.uuids, [63, 95], strict=True))


def test_a_pod_with_a_whole_gpu_and_no_limit_is_not_intercepted_but_is_measured(agent, namespace):
    namespace.start(pod("whole", container(63, "wait")))
    # Until the agent knows whose slices these are, it cannot know that the pod sets no limit.
    assert_metric_becomes(agent, namespace, "time_limit_ratio", {"whole": 1})

    assert not namespace.execute("whole", *PROGRAM, "look")["intercepted"]
    namespace.leave_running("whole", *PROGRAM, "hold=1024", "wait")
    assert_metric_becomes(agent, namespace, "memory_used_bytes", {"whole": (1024 + CONTEXT_MIB) * MIB})


def test_a_pod_with_a_whole_gpu_is_held_to_its_time_limit(agent, namespace):
    namespace.start(pod("whole", container(63, "look spin"), settings={"time-limit": "0.3"}))

    assert namespace.report("whole")["intercepted"]
    Ledger(agent, namespace).assert_limits({"whole": 0.3})
