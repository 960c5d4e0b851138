"""What an administrator can turn on: eviction, the driver's own limits, confirmation, and milder modes."""

import time
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

import pytest

from fairslice.sim.machine import Card, CgroupLimit
from hack.cluster.waiting import wait_until
from tests.cluster.observe import Ledger, assert_metric_becomes, metric
from tests.cluster.pods import CONTEXT_MIB, MIB, PROGRAM, SLICE_MIB, container, filled, pod, statuses

pytestmark = pytest.mark.cluster

# A pod of up to 63 slices goes to the first, where the driver sets no limit and a quota can be overdrawn.
CARDS = (Card(16 * 1024 * MIB), Card(24 * 1024 * MIB, cgroup_limits=True))
LIMITING_GPU, LARGE = 1, 64

CGROUP_ROOT = Path("/host/cgroup")
EVERY_OPTION = {
    "evictAfter": {"overQuotaSeconds": 2, "kernelSeconds": 2},
    "cgroupRoot": str(CGROUP_ROOT),
    "confirmBeforeStart": True,
}


@pytest.fixture
def agent(agent_on):
    return agent_on(CARDS, config=EVERY_OPTION)


def driver_limits(agent, namespace):
    """Those of the namespace's running containers."""
    ids = namespace.container_ids().values()
    limits = Ledger(agent, namespace).machine.cgroup_limits(LIMITING_GPU)
    return {folder: limit for folder, limit in limits.items() if any(each in str(folder) for each in ids)}


def test_only_offenders_are_evicted_and_a_disruption_budget_is_honoured(agent, namespace):
    budget = {"minAvailable": 1, "selector": {"matchLabels": {"protected": "yes"}}}
    namespace.kubectl.apply(
        {
            "apiVersion": "policy/v1",
            "kind": "PodDisruptionBudget",
            "metadata": {"name": "one"},
            "spec": budget,
        }
    )
    protected = pod("protected", container(4, "wait"))
    protected["metadata"]["labels"] = {"protected": "yes"}
    # The neighbour is at its quota, is refused memory, and waits behind the runaway: none is an offence.
    namespace.start(protected, pod("neighbour", container(4, "fill spin")))

    namespace.kubectl.apply(
        pod("grower", container(4, "load=2048 wait")), pod("runaway", container(4, "spin=600000"))
    )
    namespace.leave_running("protected", *PROGRAM, "load=2048", "wait")

    offenders = {"grower", "runaway", "protected"}
    wait_until("each offender is told", lambda: namespace.warned("GPUEviction") >= offenders)
    wait_until("the budget has refused an eviction", lambda: "disruption budget" in agent.log())
    wait_until("two pods are gone", lambda: len(namespace.kubectl.list("pods")) <= 2)
    assert namespace.undisturbed() == {"protected", "neighbour"}
    assert namespace.warned("GPUEviction") == offenders


def test_the_driver_holds_an_unenforced_process_to_its_containers_quota(cluster, agent, namespace):
    namespace.start(pod("static", container(LARGE, "hold=512 wait"), container(0, "wait", name="plain")))
    namespace.report("static")
    machine = Ledger(agent, namespace).machine

    limits = wait_until("the driver has a limit", lambda: driver_limits(agent, namespace))

    ((folder, limit),) = limits.items()
    assert limit == CgroupLimit(soft_bytes=0, hard_bytes=LARGE * SLICE_MIB * MIB)
    members = (cluster.sandbox.cgroup / folder.relative_to(CGROUP_ROOT) / "cgroup.procs").read_text().split()
    assert members == [str(each.pid) for each in machine.snapshot(LIMITING_GPU).processes if each.alive]
    # The interposer would have stopped it at the same point, so first make sure that it is not there.
    assert not namespace.execute("static", *PROGRAM, "unhooked", "look")["intercepted"]
    report = namespace.execute("static", *PROGRAM, "unhooked", "fill")
    # The driver refuses memory at the limit, but cuDeviceTotalMem still gives the size of the whole card.
    assert report == filled(LARGE, others_mib=512 + CONTEXT_MIB) | {"total_mib": 95 * SLICE_MIB}

    namespace.delete("static")
    wait_until("the limit is cleared", lambda: folder not in machine.cgroup_limits(LIMITING_GPU))


@contextmanager
def owners_hidden(cluster):
    """Keeps the agent from asking the kubelet who holds which slices."""
    socket = cluster.node.sandbox.path("/var/lib/kubelet/pod-resources/kubelet.sock")
    hidden = socket.rename(socket.with_name("hidden"))
    try:
        yield
    finally:
        hidden.rename(socket)


@contextmanager
def frozen(cluster, container_id):
    cluster.node.signal_container(container_id, "SIGSTOP")
    try:
        yield
    finally:
        cluster.node.signal_container(container_id, "SIGCONT")


def test_a_whole_gpu_pods_first_process_waits_for_a_slow_agent_and_is_not_intercepted(
    cluster, agent, namespace
):
    agent_id = statuses(agent.pod())["agent"]["containerID"]
    whole = pod("whole", container(63, "look wait"), initContainers=[container(0, "look wait", name="init")])

    def init_status():
        return statuses(namespace.kubectl.get("pod", "whole")).get("init", {"state": {}})

    # Left alone, the agent learns of the pod long before its container starts, with or without the setting.
    with ExitStack() as until_main_is_due:
        with owners_hidden(cluster):
            namespace.kubectl.apply(whole)
            namespace.report("whole", "init")
            until_main_is_due.enter_context(frozen(cluster, agent_id))
        wait_until("the init container's status shows it", lambda: "running" in init_status()["state"])
        cluster.node.signal_container(init_status()["containerID"], "SIGTERM")
        wait_until("the init container has ended", lambda: "terminated" in init_status()["state"])
        time.sleep(2)  # for a kubelet that does not wait to start the next one
        assert namespace.output("whole") == []

    assert not namespace.report("whole")["intercepted"]


def test_in_observe_mode_a_pod_is_measured_and_reported_but_no_longer_held(agent, namespace):
    namespace.start(pod("greedy", container(LARGE, "wait"), settings={"time-limit": "0.1"}))
    wait_until("the driver has a limit", lambda: driver_limits(agent, namespace))

    agent.stop()
    agent.install(replace(agent.setup, config={**EVERY_OPTION, "enforcement": "observe"}))

    wait_until("the driver's limit is lifted", lambda: not driver_limits(agent, namespace))
    held_mib = LARGE * SLICE_MIB + 1024
    namespace.leave_running("greedy", *PROGRAM, f"hold={held_mib}", "spin")
    namespace.warning("greedy", "over its quota of 16Gi")
    assert_metric_becomes(agent, namespace, "memory_used_bytes", {"greedy": (held_mib + CONTEXT_MIB) * MIB})
    assert metric(agent, namespace, "fairslice_gpu_unenforced_processes") == {}
    # This takes longer than evictAfter allows.
    Ledger(agent, namespace).assert_limits({"greedy": 1})
    assert namespace.warned("GPUEviction") == set()
    assert namespace.undisturbed() == {"greedy"}


def test_with_enforcement_off_a_pod_has_its_card_and_no_interposer(agent_on, namespace):
    agent = agent_on(CARDS, config={**EVERY_OPTION, "enforcement": "off"})
    namespace.start(pod("greedy", container(LARGE, "look fill wait")))

    assert not namespace.report("greedy")["intercepted"]
    assert namespace.report("greedy", number=1) == filled(95)
    assert_metric_becomes(agent, namespace, "fairslice_gpu_unenforced_processes", {"greedy": 1})
    assert driver_limits(agent, namespace) == {}
    assert namespace.warned("GPUProcessNotEnforced") == set()
