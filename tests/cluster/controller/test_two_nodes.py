"""The chart's default mode on two real nodes: what the controller plans is what the kubelets do."""

import random
from collections import Counter

import pytest

from hack.cluster.waiting import wait_until
from tests.cluster.deciding import condition, plan_of
from tests.cluster.observe import Ledger, assert_metric_becomes
from tests.cluster.pods import SLICE_MIB, container, filled, pod
from tests.cluster.restarts import replace, restart_kubelet
from tests.core.pools.objects import pool

pytestmark = pytest.mark.cluster

CARD_SLICES = 63
ON_FIRST = {"nodeSelector": {"kubernetes.io/hostname": "node-1"}}
PARTS = ("controller", "agent", "runtime", "kubelet")


@pytest.fixture(scope="module")
def agent(second_node, agent_on):
    controller = {"replicas": 1, "config": {"pools": {"minimumRunSeconds": 0}}}
    agent = agent_on("2x16Gi", mode="controller", values={"controller": controller})
    wait_until("both nodes report", lambda: len(agent.kubectl.list("gpunodes")) == 2)
    return agent


def gpus_of(namespace, name):
    return plan_of(namespace.kubectl.get("pod", name))["places"][0]["gpus"]


def reported(agent):
    return {gpu["uuid"]: gpu for node in agent.kubectl.list("gpunodes") for gpu in node["status"]["gpus"]}


def mixed_pod(number, rng):
    """Each container prints the GPUs and quotas that it was given."""

    def telling(slices, name="main"):
        return container(slices, "", name, command=["grep", "^gpu", "/.fairslice/limits"])

    size, name = rng.choice([3, 4, 4, 8, 8, 12, 16, 24, 40, CARD_SLICES]), f"mixed-{number}"
    match number % 10:
        case 0:
            return pod(name, telling(2 * min(size, 24)), settings={"gpus": "2"})
        case 1:
            return pod(name, telling(size), telling(rng.choice([size, 8]), "other"))
        case 2:
            return pod(name, telling(size), initContainers=[telling(rng.choice([4, 16]), "first")])
        case 3 | 4:
            return pod(name, telling(size), settings={"time-share": rng.choice(["0", "0.3", "0.6"])})
    return pod(name, telling(size))


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_mixed_pods_come_and_go_each_on_its_planned_gpu(agent, namespace, in_full):
    rng, fullest = random.Random(1), Counter()
    namespace.kubectl.apply(*(mixed_pod(number, rng) for number in range(200 if in_full else 50)))

    def all_have_ended():
        pods, slices, time_ppm = namespace.kubectl.list("pods"), Counter(), Counter()
        assert [each["status"] for each in pods if each["status"]["phase"] == "Failed"] == []
        for each in pods:
            if "nodeName" in each["spec"] and each["status"]["phase"] != "Succeeded":
                for place in plan_of(each)["places"]:
                    default_ppm = place["slices"] * 1_000_000 // CARD_SLICES
                    slices.update(dict.fromkeys(place["gpus"], place["slices"]))
                    time_ppm.update(dict.fromkeys(place["gpus"], place.get("timePpm", default_ppm)))
        assert max(slices.values(), default=0) <= CARD_SLICES
        assert max(time_ppm.values(), default=0) <= 1_000_000
        fullest.update(slices - fullest)
        return all(each["status"]["phase"] == "Succeeded" for each in pods) and pods

    for each in wait_until("all have ended", all_have_ended, timeout_s=840):
        for place in plan_of(each)["places"]:
            for name in place["containers"]:
                given = {line.split()[1] for line in namespace.output(each["metadata"]["name"], name)}
                assert given == set(place["gpus"]), each["metadata"]["name"]
    assert (len(fullest), max(fullest.values())) == (4, CARD_SLICES)


def test_with_6_gib_free_on_each_of_two_cards_a_10_gib_deployment_waits_with_a_reason(agent, namespace):
    namespace.start(*(pod(f"holder-{n}", container(CARD_SLICES - 24, "wait"), **ON_FIRST) for n in range(2)))
    template = pod("large", container(40, "fill wait"), restartPolicy="Always", **ON_FIRST)
    labels = {"app": "large"}
    spec = {
        "selector": {"matchLabels": labels},
        "template": {"metadata": {"labels": labels}, "spec": template["spec"]},
    }
    namespace.kubectl.apply(
        {"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": "large"}, "spec": spec}
    )

    (waiting,) = wait_until("its pod is made", lambda: namespace.kubectl.list("pods", "--selector=app=large"))
    name = waiting["metadata"]["name"]
    namespace.warning(name, "the pod needs 10Gi on one GPU; the largest free piece is 6Gi")
    row = ["node-1", "2/2", "19.5Gi/31.5Gi", "6Gi", "62%"]
    wait_until("kubectl shows it", lambda: set(row) <= set(agent.kubectl("get", "gpunode", "node-1").split()))

    namespace.delete("holder-0")
    assert namespace.report(name) == filled(40)
    assert len(namespace.kubectl.list("pods", "--selector=app=large")) == 1
    namespace.kubectl("delete", "deployment", "large")


@pytest.mark.in_full
def test_of_two_gpus_reserved_alike_a_new_pod_takes_the_idle_one_and_follows_when_the_load_swaps(
    agent, namespace
):
    namespace.start(*(pod(name, container(32, "wait"), **ON_FIRST) for name in ("a", "b")))

    for busy, idle in ("ab", "ba"):
        namespace.leave_running(busy, "timeout", "600", "python3", "/program/program.py", "spin")
        (busy_gpu,), (idle_gpu,) = gpus_of(namespace, busy), gpus_of(namespace, idle)

        def shows_it(busy_gpu=busy_gpu, idle_gpu=idle_gpu):
            gpus = reported(agent)
            return gpus[busy_gpu]["busy"] > gpus[idle_gpu]["busy"] + 0.2

        wait_until("the report shows the load", shows_it)
        namespace.start(pod("new", container(8, "wait"), **ON_FIRST))
        assert gpus_of(namespace, "new") == [idle_gpu]
        namespace.delete("new")
        namespace.kubectl("exec", busy, "--", "sh", "-c", "kill -KILL -1")


def test_a_planned_share_above_the_memory_part_holds_and_cannot_be_raised_afterwards(agent, namespace):
    namespace.start(pod("filler", container(CARD_SLICES, "wait"), **ON_FIRST))
    namespace.start(
        pod("small", container(8, "spin"), settings={"time-share": "0.75"}, **ON_FIRST),
        pod("large", container(48, "spin"), settings={"time-share": "0.25"}, **ON_FIRST),
    )
    Ledger(agent, namespace).assert_split({"small": 0.75, "large": 0.25})

    namespace.annotate("large", "time-share", "0.9")
    namespace.warning("large", "is guaranteed only 0.25, what it was scheduled with")
    assert_metric_becomes(agent, namespace, "time_share_ratio", {"filler": 1, "small": 0.75, "large": 0.25})


@pytest.mark.in_full
def test_after_restarts_in_any_order_plans_hold_and_no_room_is_lost_or_booked_twice(
    cluster, agent, namespace, order
):
    def asking(name, share, slices=8):
        return pod(name, container(slices, "fill spin"), settings={"time-share": share}, **ON_FIRST)

    namespace.start(pod("filler", container(CARD_SLICES, "wait"), **ON_FIRST))
    namespace.start(asking("small", "0.6"), asking("large", "0.2", slices=40))
    ids = namespace.container_ids()
    restart = {
        "controller": lambda: replace(agent, "controller"),
        "agent": lambda: replace(agent),
        "runtime": cluster.node.restart_runtime,
        "kubelet": lambda: restart_kubelet(cluster),
    }
    for part in order:
        restart[part]()

    agent.wait_until_serving()
    agent.wait_for_controller()
    Ledger(agent, namespace).assert_split({"small": 0.75, "large": 0.25})
    namespace.kubectl.apply(asking("eager", "0.3"))
    wait_until(
        "it is told that only 0.2 is free",
        lambda: (
            "0.2 of" in condition(namespace.kubectl.get("pod", "eager"), "PodScheduled").get("message", "")
        ),
    )
    namespace.start(asking("modest", "0.2", slices=15))
    assert namespace.report("modest") == filled(15)
    assert namespace.container_ids().items() >= ids.items()


def test_a_pod_that_names_its_node_starts_and_is_then_counted(agent, namespace):
    namespace.start(
        *(pod(f"direct-{n}", container(40, "hold=100 wait"), nodeName="node-1") for n in range(2))
    )
    namespace.kubectl.apply(pod("planned", container(40, "wait"), **ON_FIRST))

    namespace.warning("planned", f"the largest free piece is {(CARD_SLICES - 40) * SLICE_MIB / 1024:g}Gi")


def test_a_preempted_pod_gets_its_grace_period_and_its_gpu_goes_to_the_firm_pod(agent, namespace):
    agent.kubectl.apply(pool("team", namespaces=[namespace.name], guarantee=1))
    try:
        wait_until("the pool counts", lambda: "status" in agent.kubectl.get("pool", "team"))
        saving = ["sh", "-c", "trap 'sleep 2; echo saved; sleep 2; exit' TERM; sleep 600 & wait"]
        low = {"priorityClassName": "fairslice-low", "terminationGracePeriodSeconds": 60, **ON_FIRST}
        namespace.start(*(pod(f"low-{n}", container(40, "", command=saving), **low) for n in range(2)))

        namespace.kubectl.apply(
            pod("firm", container(40, "fill wait"), priorityClassName="fairslice-high", **ON_FIRST)
        )
        (victim,) = wait_until("one is preempted", lambda: namespace.warned("Preempted"))
        wait_until("it has saved its work", lambda: namespace.output(victim) == ["saved"])
        assert namespace.report("firm") == filled(40)
        wait_until("the rest run", lambda: namespace.undisturbed() == {"low-0", "low-1", "firm"} - {victim})
    finally:
        agent.kubectl("delete", "pool", "team")


@pytest.mark.in_full
def test_nodes_get_the_usual_labels_but_another_owners_are_left_alone(agent):
    def labels():
        return agent.kubectl.get("node", "node-2")["metadata"]["labels"]

    wait_until("it is labelled", lambda: labels().get("nvidia.com/gpu.count") == "2")
    assert CARD_SLICES * SLICE_MIB <= int(labels()["nvidia.com/gpu.memory"]) <= 16 * 1024

    agent.kubectl(
        "label", "--overwrite", "node", "node-2", "nvidia.com/gpu.product=theirs", "nvidia.com/gpu.count-"
    )
    wait_until("the missing one is back", lambda: "nvidia.com/gpu.count" in labels())
    assert labels()["nvidia.com/gpu.product"] == "theirs"
