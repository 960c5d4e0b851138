"""By default, what the interposer does not hold is reported, and nothing is killed."""

import sys

import pytest

from hack.cluster.agent import DRIVER_ROOT
from hack.cluster.waiting import wait_until
from tests.cluster.observe import Ledger, assert_metric_becomes, metric
from tests.cluster.pods import (
    CONTEXT_MIB,
    MIB,
    PROGRAM,
    PROGRAM_SOURCE,
    container,
    filled,
    fresh_namespace,
    pod,
)

pytestmark = [pytest.mark.cluster, pytest.mark.usefixtures("agent")]

NOT_ENFORCED = "GPUProcessNotEnforced"
UNENFORCED_PROCESSES = "fairslice_gpu_unenforced_processes"
ALL_SLICES = 63 + 95


def wait_for_offer(agent, slices):
    wait_until(f"the node offers {slices} slices", lambda: agent.offered_slices() == slices)


def node_warnings(cluster):
    events = cluster.kubectl.list(
        "events", f"--field-selector=involvedObject.kind=Node,reason={NOT_ENFORCED}"
    )
    return {event["message"] for event in events}


def test_a_process_that_bypasses_the_interposer_is_reported_on_its_pod_and_runs_on(cluster, agent, namespace):
    earlier = node_warnings(cluster)
    # The hook holds back the pod's status, so the agent sees the process before it can know whose it is.
    slow_start = {"postStart": {"exec": {"command": ["sleep", "4"]}}}
    namespace.start(
        pod("static", container(8, "unhooked look hold=512 wait", lifecycle=slow_start)),
        pod("ordinary", container(8, "look hold=256 wait")),
    )
    assert not namespace.report("static")["intercepted"]
    assert namespace.report("ordinary")["intercepted"]

    namespace.warning("static", "in container main uses 812Mi", "static or musl")
    assert metric(agent, namespace, UNENFORCED_PROCESSES) == {"static": 1}
    used_mib = {"static": 512 + CONTEXT_MIB, "ordinary": 256 + CONTEXT_MIB}
    used_bytes = {name: size_mib * MIB for name, size_mib in used_mib.items()}
    assert_metric_becomes(agent, namespace, "memory_used_bytes", used_bytes)
    assert namespace.warned(NOT_ENFORCED) == {"static"}
    assert node_warnings(cluster) == earlier
    assert Ledger(agent, namespace).memory_mib() == used_mib


def test_a_pod_with_no_slices_is_reported_and_its_memory_is_off_the_market_until_it_ends(cluster, agent):
    main = container(0, "hold=10240 wait", env=[{"name": "LD_LIBRARY_PATH", "value": "/driver/lib"}])
    main["volumeMounts"].append({"name": "driver", "mountPath": "/driver"})
    squatter = pod("squatter", main)
    squatter["spec"]["volumes"].append({"name": "driver", "hostPath": {"path": DRIVER_ROOT}})

    with fresh_namespace(cluster, profile="privileged") as namespace:
        namespace.start(squatter)

        namespace.warning("squatter", "uses 10.29Gi", "has no slices there")
        assert namespace.warned(NOT_ENFORCED) == {"squatter"}
        assert metric(agent, namespace, UNENFORCED_PROCESSES) == {"squatter": 1}
        wait_for_offer(agent, ALL_SLICES - 42)
        # On paper the first card is the best fit, but only 21 of its slices have memory behind them.
        namespace.start(pod("newcomer", container(22, "fill wait")))
        assert namespace.report("newcomer") == filled(22)
        assert Ledger(agent, namespace).memory_mib() == {"squatter": 10240 + CONTEXT_MIB}

    wait_for_offer(agent, ALL_SLICES)
    assert metric(agent, namespace, UNENFORCED_PROCESSES) == {}


def test_a_host_process_is_reported_on_the_node_and_runs_on(cluster, agent):
    program = [sys.executable, "-c", PROGRAM_SOURCE, "hold=1024", "wait"]
    host = cluster.node.sandbox.start("env", f"LD_LIBRARY_PATH={DRIVER_ROOT}/lib", *program)
    try:
        phrase = f"process {host.inner_pid} uses 1.29Gi"
        wait_until("the node has an Event", lambda: any(phrase in each for each in node_warnings(cluster)))
        assert phrase in cluster.kubectl("describe", "node")
        wait_for_offer(agent, ALL_SLICES - 6)
        assert host.process.poll() is None
    finally:
        host.stop()
    wait_for_offer(agent, ALL_SLICES)


def test_processes_with_the_same_pid_in_two_pods_are_each_charged_their_own_modules(agent, namespace):
    modules_mib = {"light": 100, "heavy": 700}
    namespace.start(*(pod(name, container(8, f"load={size} wait")) for name, size in modules_mib.items()))
    assert namespace.report("light")["pid"] == namespace.report("heavy")["pid"]

    unseen_bytes = {name: size_mib * MIB for name, size_mib in modules_mib.items()}
    assert_metric_becomes(agent, namespace, "memory_unseen_bytes", unseen_bytes)
    assert metric(agent, namespace, UNENFORCED_PROCESSES) == {}
    for name, size_mib in modules_mib.items():
        assert namespace.execute(name, *PROGRAM, "fill") == filled(8, others_mib=size_mib + CONTEXT_MIB)


@pytest.mark.usefixtures("right_to_evict")
def test_without_the_setting_offenders_are_reported_and_not_evicted(agent, namespace):
    namespace.start(
        pod("grower", container(4, "load=2048 wait")), pod("runaway", container(4, "spin=600000"))
    )

    namespace.warning("grower", "holds 2.29Gi", "over its quota of 1Gi")
    wait_for_offer(agent, ALL_SLICES - 6)
    # This comes after ten seconds, for most of which the other has been over its quota.
    namespace.warning("runaway", "has a kernel that has run for")
    assert namespace.warned("GPUEviction") == set()
    assert namespace.undisturbed() == {"grower", "runaway"}
