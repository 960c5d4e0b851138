"""Which causes follow from which figures."""

from datetime import timedelta

import pytest

from fairslice.core.explain.advice import suggest
from fairslice.core.explain.model import Condition, ContainerState, PodState
from fairslice.core.explain.pods import explain
from fairslice.core.pools.model import Wait, WaitReason
from fairslice.core.reports.pod_reports import MemoryRefusal, Pace
from fairslice.core.reports.profiles import Profile
from fairslice.core.units import GIB, MIB
from tests.core.explain.builders import NOW, container, holding, report

REFUSAL = MemoryRefusal(count=3, size_bytes=2 * GIB, used_bytes=3 * GIB, at=NOW - timedelta(seconds=5))


def pod(main=None, **fields):
    usual = {"uid": "uid-pod", "node": "node", "gpu_containers": ("main",)}
    return PodState("team", "pod", containers={"main": main or ContainerState()}, **usual | fields)


def pending(**fields):
    return pod(**{"node": "", "phase": "Pending"} | fields)


def causes(state, figures=None, now=NOW):
    return [cause.name for cause in explain(state, figures, now).causes]


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, ["Unhindered"]),
        (
            {"recent": Pace(busy=0.3, entitled=0.3, waiting=0.7, throttled=0.7), "time_limit": 0.3},
            ["AtOwnLimit"],
        ),
        # Neighbours run while it waits, but it would have no more without them.
        (
            {"recent": Pace(busy=0.3, entitled=0.3, waiting=0.7, throttled=0.4), "time_limit": 0.3},
            ["AtOwnLimit"],
        ),
        ({"recent": Pace(busy=0.4, entitled=0.4, waiting=0.6), "time_limit": 0.8}, ["FairContention"]),
        ({"recent": Pace(busy=0.1, entitled=0.4, waiting=0.9)}, ["BelowShare"]),
        ({"recent": Pace(busy=0.05, entitled=0.5)}, ["BelowShare"]),  # beside a kernel that does not end
        ({"recent": Pace(busy=0.02, entitled=0.03, waiting=0.85)}, ["BelowShare"]),  # it syncs often
        ({"recent": Pace(busy=0.2, entitled=0.2)}, ["NotSubmitting"]),
        ({"recent": Pace(busy=0.1, entitled=0.1, waiting=0.2)}, ["FairContention", "NotSubmitting"]),
        ({"recent": Pace(), "idle_since": NOW - timedelta(hours=3)}, ["NotSubmitting"]),
        ({"gpu": holding(slowdowns=("thermal",))}, ["SlowedCard", "Unhindered"]),
        ({"gpu": holding(problem="it reported Xid 79")}, ["FaultyCard", "Unhindered"]),
        ({"gpu": holding(refusal=REFUSAL)}, ["OutOfMemory", "Unhindered"]),
        ({"gpu": holding(used_bytes=5 * GIB)}, ["NotEnforced", "Unhindered"]),
        ({"enforcement": "observe"}, ["NotEnforced", "Unhindered"]),
        ({"arbiter_down": True}, ["NotEnforced"]),
        # These two seem idle only because nothing measures them.
        ({"gpu": holding(unenforced_bytes=GIB), "recent": Pace()}, ["NotEnforced"]),
        ({"enforcement": "off", "recent": Pace()}, ["NotEnforced"]),
        # Shared in space, a quarter of the GPU's time is all that a quarter of it can do.
        ({"recent": Pace(busy=0.25, entitled=0.25), "ceiling": 0.25}, ["AtOwnLimit"]),
        ({"recent": Pace(busy=0.05, entitled=0.05), "ceiling": 0.25}, ["NotSubmitting"]),
        # Side by side it is charged for a part of its time. It never waits, and may yet be slowed.
        ({"recent": Pace(busy=0.33, entitled=0.33, side_by_side=0.98)}, ["Unhindered"]),
        ({"profile": Profile(category="narrow", demand=1, side_by_side_slowdown=1.3)}, ["FairContention"]),
        ({"profile": Profile(category="narrow", demand=1, side_by_side_slowdown=1.05)}, ["Unhindered"]),
        ({"recent": None}, ["NoFigures"]),
    ],
)
def test_a_running_container_is_told_what_hinders_it(fields, expected):
    assert causes(pod(), report(container(**fields))) == expected


@pytest.mark.parametrize("reason", WaitReason)
def test_each_reason_of_the_controller_is_told_as_pool_gang_or_room_with_the_place_in_the_queue(reason):
    conditions = {
        "fairslice.io/Admitted": Condition(False, reason.value, Wait(reason, "research", 3).message),
        "PodScheduled": Condition(False, "SchedulingGated"),
    }
    (cause,) = explain(pending(conditions=conditions), None, NOW).causes
    pools, gangs = (
        {WaitReason.GUARANTEE, WaitReason.MAXIMUM, WaitReason.BEHIND},
        {WaitReason.GANG_INCOMPLETE, WaitReason.GANG_MISMATCH},
    )
    assert cause.name == "WaitingFor" + ("Pool" if reason in pools else "Gang" if reason in gangs else "Room")
    assert cause.summary.startswith("Number 3 in its pool's queue")


def test_with_no_word_from_the_controller_the_schedulers_is_given():
    message = (
        "0/2 nodes are available: 2 Insufficient fairslice.io/slices. preemption: 0/2 nodes are available"
    )
    conditions = {"PodScheduled": Condition(False, "Unschedulable", message)}
    (cause,) = explain(pending(conditions=conditions), None, NOW).causes
    assert cause.name == "WaitingForRoom"
    assert cause.summary == "0/2 nodes are available: 2 Insufficient fairslice.io/slices."


@pytest.mark.parametrize(
    ("state", "expected"),
    [
        (pending(gates=("fairslice.io/pool",)), "WaitingForScheduler"),
        (pod(ContainerState("waiting", "ImagePullBackOff"), phase="Pending"), "NotRunning"),
        (pod(phase="Failed", reason="UnexpectedAdmissionError", message="no GPU has room"), "RefusedByNode"),
        (pod(conditions={"DisruptionTarget": Condition(True, "EvictionByEvictionAPI")}), "Evicted"),
        (pod(ContainerState("terminated", exit_status=137, exit_reason="OOMKilled")), "OutOfHostMemory"),
        (pod(ContainerState("terminated", exit_status=0), phase="Succeeded"), "Ended"),
        (pod(gpu_containers=()), "NoGPU"),
        (pod(), "NoFigures"),
    ],
)
def test_a_pod_with_no_figures_is_explained_by_its_status(state, expected):
    assert causes(state) == [expected]


def test_a_crashing_container_is_told_of_its_refusal_and_not_that_it_is_idle():
    state = pod(ContainerState("waiting", "CrashLoopBackOff", exit_status=1))
    gpu = holding(refusal=REFUSAL, used_bytes=0, peak_bytes=3584 * MIB, context_bytes=300 * MIB)
    found = explain(state, report(container(gpu, recent=Pace(), idle_since=NOW)), NOW)
    assert [cause.name for cause in found.causes] == ["OutOfMemory", "NotRunning"]
    assert found.causes[0].summary == (
        "It was refused 2Gi of GPU 0 while it used 3Gi of its quota of 4Gi, 5s ago. Its peak was 3.5Gi, of "
        "which CUDA contexts took 300Mi. Refusals in all: 3."
    )


@pytest.mark.parametrize("other", [{"pod_uid": "earlier"}, {"node": "another"}])
def test_the_report_of_another_pod_with_that_name_or_from_another_node_is_not_believed(other):
    assert causes(pod(), report(container(holding(refusal=REFUSAL)), **other)) == ["NoFigures"]


def test_old_figures_of_time_are_not_told_as_if_they_were_new():
    assert causes(pod(), report(), NOW + timedelta(minutes=10)) == ["Unhindered"]
    assert causes(pod(), report(), NOW + timedelta(minutes=12)) == ["Unhindered", "NoFigures"]
    assert causes(pod(), report(), NOW + timedelta(hours=1)) == ["NoFigures"]


def test_a_pod_that_uses_a_gpu_without_asking_is_not_enforced():
    figures = report(container(holding(quota_bytes=0, unenforced_bytes=GIB), recent=None))
    found = explain(pod(gpu_containers=()), figures, NOW)
    assert [cause.name for cause in found.causes] == ["NotEnforced"]
    assert not found.suggestions


@pytest.mark.parametrize(
    ("mode", "request_"),
    [
        ("controller", {"fairslice.io/gpu-memory": "5.75Gi"}),
        ("node", {"fairslice.io/slices": "23"}),
        ("kai", {"gpu-memory": "5888"}),
        ("standalone", {"--memory": "5.75Gi"}),
    ],
)
def test_after_a_refusal_the_advice_holds_what_was_refused_in_the_spelling_of_the_mode(mode, request_):
    assert suggest(container(holding(refusal=REFUSAL)), mode, False).request == request_


def test_a_quota_too_small_for_a_context_is_named_as_that():
    refusal = MemoryRefusal(count=1, size_bytes=300 * MIB, used_bytes=0)
    gpu = holding(refusal=refusal, quota_bytes=256 * MIB, used_bytes=0, peak_bytes=0)
    found = explain(pod(ContainerState("terminated")), report(container(gpu)), NOW)
    assert "Not even a CUDA context fitted" in found.causes[0].summary
    assert found.suggestions[0].request == {"fairslice.io/slices": "2"}


def test_the_advice_says_so_when_no_quota_on_this_card_would_do():
    refusal = MemoryRefusal(count=1, size_bytes=20 * GIB, used_bytes=GIB)
    assert "takes a larger card" in suggest(container(holding(refusal=refusal)), "controller", False).basis


@pytest.mark.parametrize(
    ("mode", "demand", "request_"),
    [
        ("controller", 0.08, {"fairslice.io/gpu-memory": "1.25Gi", "fairslice.io/time-share": "0.1"}),
        # The share that it uses is kept, though its memory would no longer earn it.
        ("controller", 1, {"fairslice.io/gpu-memory": "1.25Gi", "fairslice.io/time-share": "0.25"}),
        ("node", 0.08, {"fairslice.io/slices": "7", "fairslice.io/time-share": "0.1"}),
        ("node", 1, None),
    ],
)
def test_a_request_is_lowered_to_what_was_used_but_never_at_the_cost_of_speed(mode, demand, request_):
    figures = container(holding(peak_bytes=GIB), highest_demand=demand, observed_seconds=600)
    suggestion = suggest(figures, mode, False)
    assert (suggestion and suggestion.request) == request_


def test_a_request_is_lowered_only_once_the_container_is_known_well_and_only_if_that_is_worth_it():
    young = container(holding(peak_bytes=GIB), observed_seconds=10)
    assert suggest(young, "controller", has_succeeded=False) is None
    assert suggest(young, "controller", has_succeeded=True)
    assert suggest(container(observed_seconds=600), "controller", False) is None


@pytest.mark.parametrize(
    ("state", "at", "size"),
    [
        (ContainerState(), NOW - timedelta(days=9), "2.5Gi"),
        (ContainerState(), None, "2.5Gi"),
        (ContainerState(), NOW - timedelta(minutes=9), "11.5Gi"),
        (ContainerState(exit_status=1), NOW - timedelta(days=9), "11.5Gi"),
        (ContainerState("terminated", exit_status=1), NOW - timedelta(days=9), "11.5Gi"),
    ],
)
def test_a_refusal_that_a_container_has_long_outlived_no_longer_sets_the_advice(state, at, size):
    refusal = MemoryRefusal(count=1, size_bytes=9 * GIB, used_bytes=GIB, at=at)
    gpu = holding(refusal=refusal, quota_bytes=8 * GIB, used_bytes=GIB, peak_bytes=2 * GIB)
    figures = report(container(gpu, observed_seconds=86400), mode="controller")
    (suggestion,) = explain(pod(state), figures, NOW).suggestions
    assert suggestion.request["fairslice.io/gpu-memory"] == size


@pytest.mark.parametrize(
    ("obstacle", "is_room"),
    [
        ("pod has unbound immediate PersistentVolumeClaims", False),
        ("2 node(s) had untolerated taint {nvidia.com/gpu: present}", False),
        ("2 Insufficient cpu", False),
        ("1 Insufficient cpu, 1 Insufficient fairslice.io/slices", True),
        ("2 node(s) had GPU room for each container, but not for all together", True),
    ],
)
def test_a_smaller_request_is_advised_only_if_the_scheduler_lacks_gpu_room(obstacle, is_room):
    conditions = {"PodScheduled": Condition(False, "Unschedulable", f"0/2 nodes are available: {obstacle}.")}
    (cause,) = explain(pending(conditions=conditions), None, NOW).causes
    assert (cause.name, "less memory" in cause.cure) == (
        "WaitingForRoom" if is_room else "WaitingForNode",
        is_room,
    )
    assert obstacle in cause.summary
    conditions["fairslice.io/Admitted"] = Condition(False, WaitReason.ROOM.value)
    assert causes(pending(conditions=conditions)) == [cause.name]


def test_a_failed_pod_is_told_its_own_reason_beside_its_gpu_troubles():
    state = pod(ContainerState("terminated"), phase="Failed", reason="DeadlineExceeded", message="Too long")
    ended, refused = explain(state, report(container(holding(refusal=REFUSAL))), NOW).causes
    assert (ended.name, ended.summary, refused.name) == (
        "Ended",
        "DeadlineExceeded: Too long.",
        "OutOfMemory",
    )
