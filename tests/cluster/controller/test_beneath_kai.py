"""The mode beneath KAI. KAI itself is not run: the tests make the objects that its binder makes."""

import json

import pytest

from fairslice.sim.machine import Machine
from hack.cluster.agent import TICKET
from hack.cluster.waiting import wait_until
from tests.cluster.observe import Ledger, metric, samples
from tests.cluster.pods import CONTEXT_MIB, container, pod

pytestmark = pytest.mark.cluster

RESERVATIONS = "kai-resource-reservation"


@pytest.fixture(scope="module")
def agent(agent_on):
    return agent_on("2x16Gi", mode="kai", values={"controller": {"replicas": 1}})


@pytest.fixture
def reservations(cluster):
    kubectl = cluster.kubectl.within(RESERVATIONS)
    kubectl.apply(
        {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": RESERVATIONS}},
        {"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": "default"}},
    )
    yield kubectl
    kubectl("delete", "pods", "--all")


def reservation(group, gpu):
    holder = pod(f"gpu-reservation-{group}", container(0, "", command=["sleep", "600"], volumeMounts=[]))
    holder["metadata"] |= {
        "labels": {"runai-gpu-group": group},
        "annotations": {"run.ai/reserve_for_gpu_index": gpu},
    }
    holder["spec"] |= {"nodeName": "node-1", "volumes": []}
    return holder


def place_as_kai_does(namespace, name, annotations, gpu, queue, group="g", init=None):
    """With no NVIDIA runtime here to obey KAI's NVIDIA_VISIBLE_DEVICES, CUDA's own variable stands in."""
    main = container(0, "fill spin", env=[{"name": "CUDA_VISIBLE_DEVICES", "value": gpu}])
    fractional = pod(name, main, schedulerName="kai-scheduler")
    if init:
        fractional["spec"] |= {
            "initContainers": [main | {"name": init}],
            "containers": [container(0, "wait")],
        }
    fractional["metadata"] |= {"annotations": annotations, "labels": {"kai.scheduler/queue": queue}}
    namespace.kubectl.apply(fractional)
    namespace.kubectl("label", "pod", name, f"runai-gpu-group={group}")
    binding = {
        "apiVersion": "v1",
        "kind": "Binding",
        "metadata": {"name": name},
        "target": {"name": "node-1"},
    }
    namespace.kubectl("create", "--filename=-", stdin=json.dumps(binding))


def test_kais_requests_hold_on_the_gpu_that_kai_reserved(agent, namespace, reservations):
    gpu = Machine(agent.state_dir / "simgpu").uuids[1]
    reservations.apply(reservation("g", gpu))
    place_as_kai_does(namespace, "part", {"gpu-fraction": "0.75"}, gpu, "vision")
    place_as_kai_does(namespace, "size", {"gpu-memory": "4000"}, gpu, "speech")

    assert agent.offered_slices() == 0
    assert namespace.kubectl.get("pod", "size")["spec"]["containers"][0]["resources"]["limits"] == {
        TICKET: "1"
    }
    assert (
        namespace.report("size").items() >= {"total_mib": 4000, "allocated_mib": 4000 - CONTEXT_MIB}.items()
    )
    assert namespace.report("part")["total_mib"] == pytest.approx(0.75 * 16_000, abs=300)
    wait_until("their statuses name them", lambda: len(namespace.container_ids()) == 2)
    ledger = Ledger(agent, namespace)
    assert ledger.memory_mib(1)["size"] == 4000
    ledger.assert_split({"part": 0.75, "size": 0.25})
    used = samples(agent, namespace, "gpu_seconds_total")
    assert {each.labels["pod"]: each.labels["pool"] for each in used} == {"part": "vision", "size": "speech"}

    namespace.kubectl(
        "annotate", "--overwrite", "pod", "size", "gpu-memory=9000", "fairslice.io/time-limit=0.1"
    )
    ledger.assert_limits({"part": 1, "size": 0.1})
    assert metric(agent, namespace, "memory_limit_bytes")["size"] == 4000 << 20


def test_a_container_waits_for_a_reservation_that_its_owner_cannot_forge(agent, namespace, reservations):
    gpu = Machine(agent.state_dir / "simgpu").uuids[0]
    namespace.kubectl.apply(reservation("late", gpu))
    place_as_kai_does(namespace, "early", {"gpu-memory": "1000"}, gpu, "vision", group="late")

    namespace.warning("early", "reservation pods", "hold 0")
    assert namespace.output("early") == []
    namespace.kubectl("delete", "pod", "gpu-reservation-late")
    reservations.apply(reservation("late", gpu))
    assert wait_until("it starts", lambda: namespace.output("early"))
    assert namespace.report("early")["total_mib"] == 1000


def test_an_init_container_is_held_to_kais_request(agent, namespace, reservations):
    gpu = agent.machine().uuids[0]
    reservations.apply(reservation("init", gpu))
    asked = {"gpu-memory": "2000", "gpu-fraction-container-name": "prepare"}
    place_as_kai_does(namespace, "staged", asked, gpu, "vision", group="init", init="prepare")
    assert namespace.report("staged", "prepare")["allocated_mib"] == 2000 - CONTEXT_MIB
