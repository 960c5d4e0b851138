"""The webhook and the extender, under a real API server and scheduler."""

import base64
import json
import time
from collections import Counter
from datetime import UTC, datetime, timedelta

import pytest

from fairslice.controller.certificates import make_pair
from hack.cluster.agent import SLICES
from hack.cluster.waiting import wait_until
from tests.cluster.deciding import condition, deciding, gpu_node, plan_of, pod

pytestmark = pytest.mark.cluster


@pytest.fixture(scope="module")
def running(control_plane):
    with deciding(control_plane, translate=["kai", "hkube", "hami"], runtimeClassName="nvidia") as cluster:
        runtime = {"kind": "RuntimeClass", "metadata": {"name": "nvidia"}, "handler": "nvidia"}
        cluster.kubectl.apply({"apiVersion": "node.k8s.io/v1", **runtime})
        yield cluster


@pytest.fixture
def plane(running):
    yield running
    print(running.logs(), running.kubectl("get", "pods,events"))
    running.clear()
    assert "Traceback" not in running.logs()


def cards_of(pods):
    return Counter(
        gpu for each in pods.values() for place in plan_of(each)["places"] for gpu in place["gpus"]
    )


def test_a_size_becomes_slices_and_the_pod_is_sent_our_way(plane):
    stored, _ = plane.dry_run(pod("p", {"gpu-memory": "3000Mi"}, {"gpus": 2}))

    spec = stored["spec"]
    assert spec["containers"][0]["resources"] == {"limits": {SLICES: "24"}, "requests": {SLICES: "24"}}
    assert (spec["schedulerName"], spec["runtimeClassName"]) == ("fairslice", "nvidia")
    assert {"key": "nvidia.com/gpu", "operator": "Exists", "effect": "NoSchedule"} in spec["tolerations"]
    assert "schedulingGates" not in spec


def test_a_mistake_is_refused_with_its_cause_and_cure(plane):
    mistakes = {
        "write fairslice.io/gpu-memory: 16Gi": pod("p", {"slices": "16Gi"}),
        "give its unit": pod("p", {"gpu-memory": "16"}),
        "750Gi of one GPU": pod("p", {"slices": "3k"}),
        "'500m': write a whole number": pod("p", {"slices": "500m"}),
        "'0': write a whole number": pod("p", {"slices": "0"}),
        "did you mean 'fairslice.io/slices'": pod("p", {"slice": 4}),
        "did you mean 'time-limit'": pod("p", {"slices": 4}, {"time-limt": 0.5}),
        "lower the share or raise the limit": pod("p", {"slices": 4}, {"time-share": 0.6, "time-limit": 0.5}),
        "move it to the limits": pod("p", settings={"gpu-memory": "4Gi"}),
        "only fairslice's controller may write": pod("p", {"slices": 4}, {"plan": "{}"}),
    }

    for cure, mistaken in mistakes.items():
        assert cure in plane.refusal(mistaken)


def test_a_quota_too_small_for_a_context_is_let_through_with_a_warning(plane):
    assert "CUDA context" in plane.dry_run(pod("p", {"gpu-memory": "512Mi"}))[1]
    assert "CUDA context" not in plane.dry_run(pod("p", {"gpu-memory": "1Gi"}))[1]


def test_pods_written_for_kai_hkube_and_hami_are_placed_as_they_ask(plane):
    plane.add_nodes(gpu_node("t4", 2), gpu_node("a10", 1, "NVIDIA A10", 32))
    wait_until(
        "the cards are known",
        lambda: not plane.refusal(pod("p", settings={"fraction": 1, "gpu-model": "A10"})),
    )
    kai = pod("kai", schedulerName="kai-scheduler")
    kai["metadata"]["annotations"] = {"gpu-fraction": "0.25", "gpu-fraction-num-devices": "2"}
    hkube = pod("hkube", {"nvidia.com/gpu": 1}, labels={"runai/queue": "q"}, schedulerName="kai-scheduler")
    hkube["metadata"]["annotations"] = {"gpu-memory": "512", "gpu-fraction": "0.5"}
    hkube["spec"]["containers"][0]["name"] = "algorunner"
    hkube["spec"]["containers"].insert(0, {"name": "worker", "image": "none"})
    hami_limits = {"nvidia.com/gpu": 1, "nvidia.com/gpumem": 3000, "nvidia.com/gpucores": 30}
    plane.create(kai, hkube, pod("hami", hami_limits, {"nvidia.com/use-gputype": "A10"}))

    plane.wait_for_bound({"kai": 1, "hkube": 1, "hami": 1})
    places = {name: plan_of(each)["places"][0] for name, each in plane.bound().items()}
    assert (places["kai"]["slices"], sorted(places["kai"]["gpus"])) == (16, ["GPU-t4-0", "GPU-t4-1"])
    assert places["hkube"].items() >= {"containers": ["algorunner"], "slices": 2, "timePpm": 500_000}.items()
    assert places["hami"].items() >= {"gpus": ["GPU-a10-0"], "slices": 12, "timePpm": 300_000}.items()


def test_a_burst_of_halves_puts_exactly_two_on_each_card_and_the_rest_wait(plane):
    plane.add_nodes(gpu_node("a", 4), gpu_node("b", 4))
    plane.create(*(pod(f"half-{number}", {"slices": 32}) for number in range(20)))

    plane.wait_for_bound({"half": 16})
    assert list(cards_of(plane.bound()).values()) == [2] * 8
    waiting = next(iter(plane.pods().keys() - plane.bound().keys()))
    plane.wait_for_condition(waiting, "PodScheduled", "too little free GPU memory")

    plane.kubectl("delete", "pod", next(iter(plane.bound())))
    plane.wait_for_bound({"half": 16})
    assert list(cards_of(plane.bound()).values()) == [2] * 8


def test_time_is_booked_apart_from_memory(plane):
    plane.add_nodes(gpu_node("a", 1))
    plane.create(pod("first", {"slices": 4}, {"time-share": 0.7}))
    plane.wait_for_bound({"first": 1})

    plane.create(pod("eager", {"slices": 4}, {"time-share": 0.4}))
    plane.wait_for_condition("eager", "PodScheduled", "the largest free piece is 0.3 of a GPU's time")
    plane.create(pod("modest", {"slices": 60}, {"time-share": 0}))
    plane.wait_for_bound({"first": 1, "modest": 1})


def test_a_node_whose_kubelet_has_no_slices_gets_no_pod_until_it_has(plane):
    node, report = gpu_node("a", 1)
    node["status"] = {key: {**room, SLICES: "0"} for key, room in node["status"].items()}
    plane.create(node, report, pod("p", {"slices": 4}))
    plane.wait_for_condition("p", "PodScheduled", "too few healthy GPUs")

    change = json.dumps({"status": gpu_node("a", 1)[0]["status"]})
    plane.kubectl("patch", "node", "a", "--subresource=status", f"--patch={change}")
    plane.wait_for_bound({"p": 1})


def test_a_waiting_pod_starts_when_a_card_recovers_though_the_scheduler_does_not_watch_cards(plane):
    node, report = gpu_node("a", 1)
    (card,) = report["status"]["gpus"]
    card["healthy"] = False
    plane.create(node, report, pod("p", {"slices": 4}))
    plane.wait_for_condition("p", "PodScheduled", "too few healthy GPUs")
    time.sleep(3)  # its own first retries

    change = json.dumps({"status": {"gpus": [card | {"healthy": True}]}})
    plane.kubectl("patch", "gpunode", "a", "--type=merge", f"--patch={change}")
    plane.wait_for_bound({"p": 1})


def test_a_certificate_near_its_end_is_renewed_and_no_review_fails(plane):
    def secret():
        return plane.plane.kubectl.get("secret", "fairslice-webhook")["data"]

    def trusted():
        webhook = plane.kubectl.get("mutatingwebhookconfiguration", "fairslice")["webhooks"][0]
        return base64.b64decode(webhook["clientConfig"]["caBundle"]).count(b"BEGIN CERTIFICATE")

    aged = make_pair("fairslice-webhook.fairslice.svc", datetime.now(UTC) - timedelta(days=300))
    data = {"newest.pem": base64.b64encode(aged).decode()}
    plane.plane.kubectl("patch", "secret", "fairslice-webhook", f"--patch={json.dumps({'data': data})}")

    def is_renewed():
        assert plane.refusal(pod("p", {"slices": 4})) == ""
        return trusted() == 2

    wait_until("both certificates are trusted", is_renewed)
    assert secret()["previous.pem"] == data["newest.pem"] != secret()["newest.pem"]


def test_with_the_controller_dead_only_gpu_pods_are_held_up_and_the_other_replica_takes_over(plane):
    plane.add_nodes(gpu_node("a", 2))
    leader, standby = plane.replicas[-1], plane.add_replica()
    plane.create(pod("big-1", {"slices": 40}), pod("big-2", {"slices": 40}))
    plane.wait_for_bound({"big": 2})
    assert not standby.leads()

    leader.kill()
    assert "failed calling webhook" in plane.refusal(pod("p", {"slices": 4}))
    assert plane.refusal(pod("plain")) == ""
    plane.serve_from(standby)
    plane.create(pod("big-3", {"slices": 40}), pod("deleted", {"slices": 24}), pod("rest-1", {"slices": 24}))
    plane.kubectl("delete", "pod", "deleted")
    plane.create(pod("rest-2", {"slices": 24}))

    plane.wait_for_bound({"big": 2, "rest": 2})
    assert list(cards_of(plane.bound()).values()) == [2, 2]
    assert condition(plane.pods()["big-3"], "PodScheduled")["reason"] == "Unschedulable"
