"""What only a real kubelet and runtime can show of restarts, lost state and other plugins."""

import json
import shutil
import signal
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

from fairslice.node.watchdog import PATIENCE_S
from fairslice.sim.machine import Machine
from hack.cluster.agent import SLICES
from hack.cluster.waiting import wait_until
from tests.cluster.observe import Ledger, assert_metric_becomes, metric
from tests.cluster.pods import MIB, PROGRAM, container, filled, pod, statuses
from tests.cluster.restarts import replace, restart_kubelet

pytestmark = pytest.mark.cluster

ALL_SLICES = 63 + 95
LIMITED = {"time-limit": "0.3"}
PARTS = ("workload", "agent", "runtime", "kubelet")


def deployment(name, slices):
    template = pod(name, container(slices, "fill spin"), settings=LIMITED, restartPolicy="Always")
    template["metadata"]["labels"] = {"app": name}
    spec = {
        "selector": {"matchLabels": {"app": name}},
        "template": {k: template[k] for k in ("metadata", "spec")},
    }
    return {"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": name}, "spec": spec}


@pytest.fixture
def server(namespace):
    """A Deployment. Returns a function that waits for a container of it other than those given."""

    def running(*earlier):
        def find():
            ids = namespace.container_ids().items()
            return [(name, id_) for name, id_ in ids if name.startswith("server") and id_ not in earlier]

        return wait_until("the Deployment has a running pod", find, 150)[0]

    namespace.kubectl.apply(deployment("server", 4))
    yield running
    namespace.kubectl("delete", "deployment", "server")


def assert_is_held(agent, namespace, name):
    assert namespace.report(name) == filled(4)
    Ledger(agent, namespace).assert_limits({name: 0.3})


def wait_for_offer(agent, slices):
    wait_until(f"the node offers {slices} slices", lambda: agent.offered_slices() == slices)


@contextmanager
def kubelet_down(cluster, agent):
    cluster.node.stop_kubelet()
    yield
    # Otherwise the old count would look like the new kubelet's.
    nothing = json.dumps({"status": {"allocatable": {SLICES: "0"}}})
    cluster.kubectl("patch", "node", cluster.node.name, "--subresource=status", f"--patch={nothing}")
    cluster.node.start_kubelet()
    wait_for_offer(agent, ALL_SLICES)


def record_of(agent, namespace, name):
    def find():
        for path in agent.state_dir.glob("tenants/*/record.json"):
            tenant = json.loads(path.read_text())["tenant"]
            owner = tenant["owner"] or {}
            if (owner.get("namespace"), owner.get("pod")) == (namespace.name, name) and tenant["configured"]:
                return path.parent, set(tenant["slices"])
        return None

    return wait_until(f"{name} has its settings", find)


def test_restarts_that_follow_each_other_in_any_order_disturb_no_other_pod(
    cluster, agent, namespace, server, order
):
    namespace.start(pod("steady", container(8, "hold=512 spin"), settings={"time-limit": "0.5"}))
    (name, first), steady = server(), namespace.container_ids()["steady"]
    record_of(agent, namespace, name)
    restart = {
        "workload": lambda: cluster.node.signal_container(first, "SIGKILL"),
        "agent": lambda: replace(agent),
        "runtime": cluster.node.restart_runtime,
        "kubelet": lambda: restart_kubelet(cluster),
    }
    for part in order:
        restart[part]()

    agent.wait_until_serving()
    assert_is_held(agent, namespace, server(first)[0])
    assert namespace.container_ids()["steady"] == steady
    assert namespace.execute("steady", *PROGRAM, "fill") == filled(8, others_mib=812)


@pytest.mark.timeout(900)
def test_kubelet_restarts_leave_running_completed_and_staged_pods_as_they_were(
    cluster, agent, namespace, in_full
):
    namespace.start(
        pod("running", container(4, "fill wait")),
        pod("completed", container(4, "fill")),
        pod("staged", container(4, "fill wait"), initContainers=[container(0, "look", name="init")]),
        pod("gpu-staged", container(4, "fill wait"), initContainers=[container(4, "fill", name="init")]),
    )

    def state():
        pods = {each["metadata"]["name"]: each["status"]["phase"] for each in namespace.kubectl.list("pods")}
        return pods, namespace.container_ids()

    wait_until("one has completed", lambda: state()[0]["completed"] == "Succeeded")
    before, slices = state(), record_of(agent, namespace, "running")
    for _ in range(20 if in_full else 1):
        with kubelet_down(cluster, agent):
            pass
    namespace.start(pod("new", container(4, "fill wait")))
    assert record_of(agent, namespace, "running") == slices
    assert slices[1].isdisjoint(record_of(agent, namespace, "new")[1])
    namespace.delete("new")
    assert state() == before


def test_a_kubelet_that_has_lost_its_checkpoint_gives_no_slice_twice(cluster, agent, namespace):
    namespace.start(
        pod("old", container(50, "fill wait")),
        pod("restarts", container(4, "fill spin"), settings=LIMITED, restartPolicy="Always"),
    )
    first_folder, _ = record_of(agent, namespace, "restarts")
    ids = namespace.container_ids()
    with kubelet_down(cluster, agent):
        cluster.node.sandbox.path("/var/lib/kubelet/device-plugins/kubelet_internal_checkpoint").unlink()

    namespace.start(pod("new", container(50, "fill wait")))
    assert namespace.report("new") == filled(50)
    cluster.node.signal_container(ids["restarts"], "SIGKILL")
    assert namespace.report("restarts", number=1) == filled(4)
    wait_until("its first tenant is released", lambda: not first_folder.exists())
    assert_is_held(agent, namespace, "restarts")
    assert namespace.container_ids()["old"] == ids["old"]


def test_a_container_whose_files_are_gone_does_not_start_until_they_are_rebuilt(cluster, agent, namespace):
    namespace.start(pod("bereft", container(4, "fill wait"), settings=LIMITED, restartPolicy="Always"))
    folder, _ = record_of(agent, namespace, "bereft")
    namespace.report("bereft")
    agent_id = statuses(agent.pod())["agent"]["containerID"]
    cluster.node.signal_container(agent_id, "SIGSTOP")
    try:
        shutil.rmtree(folder)
        cluster.node.signal_container(namespace.container_ids()["bereft"], "SIGKILL")
        namespace.warning("bereft", "error mounting", "/.fairslice/guard")
        assert len(namespace.output("bereft")) <= 1
    finally:
        replace(agent)
        cluster.node.signal_container(agent_id, "SIGKILL")

    agent.wait_until_serving()
    namespace.warning("bereft", "files on the node were lost")
    wait_until("it runs again", lambda: "bereft" in namespace.container_ids())
    assert namespace.execute("bereft", *PROGRAM, "look")["intercepted"]
    assert_metric_becomes(agent, namespace, "time_limit_ratio", {"bereft": 0.3})


def test_a_pod_frozen_through_its_cgroup_loses_its_turns_and_keeps_its_memory(cluster, agent, namespace):
    namespace.start(pod("frozen", container(32, "hold=512 spin")), pod("neighbour", container(8, "spin")))
    ledger, shares = Ledger(agent, namespace), {"frozen": 0.8, "neighbour": 0.2}
    ledger.assert_split(shares)
    with cluster.node.frozen(namespace.container_ids()["frozen"]):
        ledger.assert_limits({"frozen": 0, "neighbour": 1})
        assert metric(agent, namespace, "memory_used_bytes")["frozen"] == 812 * MIB
    ledger.assert_split(shares)


@pytest.mark.parametrize("gpu_pod_arrives", [False, True], ids=["by the probe", "by its own timer"])
@pytest.mark.in_full
def test_a_frozen_agent_is_replaced(cluster, agent, namespace, gpu_pod_arrives):
    namespace.start(pod("steady", container(4, "fill spin"), settings=LIMITED))
    record_of(agent, namespace, "steady")
    ids, agent_pod = namespace.container_ids(), agent.pod()
    frozen_id = statuses(agent_pod)["agent"]["containerID"]
    cluster.node.signal_container(frozen_id, "SIGSTOP")
    if gpu_pod_arrives:  # the kubelet then waits for the agent, and does nothing else
        namespace.kubectl.apply(pod("arrival", container(4, "fill wait")))
    namespace.start(pod("plain", container(0, "wait")), timeout_s=2 * PATIENCE_S)

    def end_of_the_frozen():
        status = statuses(agent.pod())["agent"]
        return status["containerID"] != frozen_id and status["lastState"]["terminated"]

    end = wait_until("the agent has a new container", end_of_the_frozen, 2 * PATIENCE_S)
    assert end["exitCode"] == 128 + signal.SIGKILL
    killings = f"--field-selector=reason=Killing,involvedObject.uid={agent_pod['metadata']['uid']}"
    # A kubelet that was waiting gets round to the probe's verdict only after the agent has ended.
    acted = any(each["firstTimestamp"] < end["finishedAt"] for each in agent.kubectl.list("events", killings))
    assert acted != gpu_pod_arrives
    if gpu_pod_arrives:
        assert namespace.kubectl.get("pod", "arrival")["status"]["reason"] == "UnexpectedAdmissionError"

    replace(agent)  # or the next test would find its restarts delayed
    agent.wait_until_serving()
    assert_is_held(agent, namespace, "steady")
    assert namespace.container_ids()["steady"] == ids["steady"]


def test_a_full_card_that_is_cordoned_or_offered_twice_takes_no_room_from_the_other(
    cluster, agent, namespace
):
    namespace.start(pod("resident", container(60, "fill wait")))
    uuids = Machine(agent.state_dir / "simgpu").uuids
    cluster.kubectl("annotate", "node", cluster.node.name, "fairslice.io/cordon=0")
    try:
        wait_for_offer(agent, ALL_SLICES - 3)
        namespace.start(pod("large", container(94, "fill wait")))
        assert namespace.report("large") == filled(94)
        program = Path(__file__).parents[1] / "other_plugin.py"
        rival = cluster.node.sandbox.start(sys.executable, program, "nvidia.com/gpu", uuids[1])
        try:
            wait_for_offer(agent, ALL_SLICES - 4)
        finally:
            rival.stop()
    finally:
        cluster.kubectl("annotate", "node", cluster.node.name, "fairslice.io/cordon-")
    wait_for_offer(agent, ALL_SLICES)
    assert namespace.undisturbed() == {"resident", "large"}


@pytest.mark.in_full
def test_after_a_reboot_with_a_late_driver_a_deployment_returns_with_its_limits(
    cluster, agent, namespace, server, in_full
):
    namespace.start(pod("bare", container(4, "fill wait"), restartPolicy="Always"))
    _, first = server()
    machine = Machine(agent.state_dir / "simgpu")
    waits = agent.log().count("waiting for the driver")

    cluster.node.power_off()
    assert machine.unload_driver()
    try:
        cluster.node.power_on()
        wait_until("the agent is back", lambda: agent.log().count("waiting for the driver") > waits, 150)
        time.sleep(60 * in_full)
    finally:
        machine.load_driver()

    assert_is_held(agent, namespace, server(first)[0])
    # The kubelet admits pods before any plugin can have registered.
    assert namespace.kubectl.get("pod", "bare")["status"]["reason"] == "UnexpectedAdmissionError"
