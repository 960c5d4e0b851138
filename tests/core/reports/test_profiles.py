"""What is learnt from a tenant's counters, in virtual time; and from real programs on the simulated GPU."""

import random
import sys
from dataclasses import replace
from itertools import groupby

import pytest
from pytest import approx

from fairslice.core.reports.node_reports import USE_INTERVAL_S, GpuReport, NodeReport, TenantReport, is_due
from fairslice.core.reports.pod_reports import Backlog
from fairslice.core.reports.profiles import IDLE_S, Profile, Profiler
from fairslice.core.scheduling.profile_store import PROFILE, StoredProfiles
from fairslice.core.tenants.usage import Histogram, Traits, Usage
from fairslice.core.units import SECOND
from hack.cluster.waiting import wait_until
from hack.harness.standalone import WORKLOAD
from tests.core.explain.builders import NOW, as_json, container, fairslice, put_pod, report

TICK_S = 2
IDLE = Usage()


def tick(work=1.0, *, width=1.0, waited=0.0, throttled=0.0, stretched=0.0, paused=0.0, pauses=0):
    """One reading's worth of 1 ms kernels. The arguments are parts of its time."""

    def ns(part):
        return round(part * TICK_S * SECOND)

    sized = (ns(work), ns(work * width)) if width else (0, 0)
    together = (ns(work + stretched), ns(work)) if stretched else (0, 0)
    return Usage(
        gpu_ns=ns(work),
        wait_ns=ns(waited + stretched),
        throttled_ns=ns(throttled),
        kernels=Histogram((ns(work) // 1_000_000,), ns(work)),
        traits=Traits(*sized, pauses, ns(paused), *together),
    )


def watch(ticks):
    """The profile after each."""
    profiler, total, seen = Profiler(), Usage(), []
    for index, each in enumerate(ticks):
        total = total.then(each)
        profiler.note(total, 1000 + index * TICK_S)
        seen.append(profiler.profile)
    return seen


def changes(seen):
    return [category for category, _ in groupby(each.category for each in seen if each)]


@pytest.mark.parametrize(
    ("each", "category", "figures"),
    [
        (tick(), "saturating", {"demand": 1, "width": 1, "kernel_seconds": 0.001, "burst_seconds": None}),
        (tick(width=0.2), "narrow", {"demand": 1, "width": 0.2}),
        (tick(0.05, width=0.2, paused=0.95, pauses=20), "light", {"demand": 0.05, "burst_seconds": 0.005}),
        (tick(0.4, paused=0.6, pauses=4), "bursty", {"demand": 0.4, "density": 1, "burst_seconds": 0.2}),
        (tick(0.4), "moderate", {"demand": 0.4, "density": 0.4}),
        (tick(width=None), "saturating", {"width": None}),
        (Usage(gpu_ns=SECOND), "moderate", {"demand": 0.5, "kernel_seconds": None, "slowdown": None}),
        # Neighbours and limits change its speed, and not what it is.
        (tick(0.05, waited=0.95), "saturating", {"demand": 1, "slowdown": 20, "side_by_side_slowdown": 1}),
        (tick(0.3, waited=0.7, throttled=0.7), "saturating", {"demand": 1, "slowdown": 1}),
        (tick(0.8, stretched=0.2), "saturating", {"slowdown": 1.25, "side_by_side_slowdown": 1.25}),
        (tick(0.2, waited=0.5, paused=0.3, pauses=2), "bursty", {"demand": 0.4, "slowdown": 3.5}),
        # Two processes, each of which pauses while the other works.
        (tick(0.6, paused=1.4, pauses=8), "bursty", {"density": 1}),
    ],
)
def test_a_steady_tenant_is_described_as_it_would_run_alone(each, category, figures):
    profile = watch([each] * 20)[-1]
    assert profile.category == category
    assert {name: getattr(profile, name) for name in figures} == approx(figures)


def test_kernels_that_are_no_longer_counted_are_forgotten():
    """As when a container turns out to have whole GPUs. Its time must not be divided by a fading count."""
    counted, uncounted = [tick()] * 10, [Usage(gpu_ns=TICK_S * SECOND)] * 1000
    assert watch(counted + uncounted)[-1] == Profile(category="saturating", demand=1)


def test_streams_that_overlap_count_once():
    overlapping = replace(tick(0.2), kernels=tick(1.6).kernels, traits=tick(1.6).traits)
    profile = watch([overlapping] * 10)[-1]
    assert (profile.demand, profile.kernel_seconds) == (0.2, 0.001)


def test_nothing_is_learnt_from_the_wait_for_the_first_kernel_or_from_the_first_seconds():
    seen = watch([IDLE] * 20 + [tick(0.01, width=0.1)] * 3 + [tick()] * 4)
    assert not any(seen[:-1])
    assert (seen[-1].category, seen[-1].demand, seen[-1].width) == ("saturating", 1, 1)


def test_idleness_changes_nothing_but_long_pauses_are_part_of_a_rhythm():
    woken = tick(paused=IDLE_S * 5, pauses=1)
    seen = watch([tick()] * 20 + [IDLE] * int(IDLE_S * 5) + [woken] + [tick()] * 4)
    assert {each.demand for each in seen if each} == {1}

    seen = watch(([tick(paused=10, pauses=1)] + [tick()] * 6 + [IDLE] * 10) * 12)
    assert changes(seen[20:]) == ["bursty"]
    assert (seen[-1].demand, seen[-1].burst_seconds) == (approx(7 / 17, abs=0.06), approx(14, abs=2))


def test_a_tenant_on_a_bound_does_not_flap_and_one_that_changes_is_followed():
    chance = random.Random(1)
    on_bound = [tick(chance.uniform(0.6, 1)) for _ in range(1000)]
    demands = [each.demand for each in watch(on_bound) if each]
    assert len(list(groupby(demand >= 0.8 for demand in demands))) > 20
    assert changes(watch(on_bound)) in (["saturating"], ["moderate", "saturating"])
    assert changes(watch([tick()] * 1000 + [tick(width=0.1)] * 60)) == ["saturating", "narrow"]


def test_a_new_category_is_worth_a_write_and_a_drifting_figure_is_not():
    first = Profile(category="bursty", demand=0.4, kernel_seconds=0.001, side_by_side_slowdown=1)

    def is_written(old, new):
        backlog, pod = Backlog(), report(container(profile=old))
        backlog.tried(*backlog.due([pod], 0), True, 0)
        return bool(backlog.due([report(container(profile=new))], USE_INTERVAL_S))

    assert is_written(None, first)
    assert is_written(first, first.model_copy(update={"category": "narrow"}))
    assert is_written(first, first.model_copy(update={"side_by_side_slowdown": 1.3}))
    assert not is_written(first, first.model_copy(update={"demand": 0.42, "kernel_seconds": 0.002}))

    def node(profile):
        tenant = TenantReport(slices=1, time_share=0, profile=profile)
        return NodeReport(
            reported_at=NOW, gpus=[GpuReport(uuid="a", model="Card", slices=4, tenants=[tenant])]
        )

    assert [is_due(node(None), node(first), age_s) for age_s in (3, USE_INTERVAL_S)] == [False, True]
    assert not is_due(node(first), node(first), USE_INTERVAL_S)


def test_explain_gives_the_remembered_profile_until_there_is_a_measured_one(api):
    def explained(profile, annotation):
        put_pod(api, report(container(profile=profile)))
        api.put(
            "pods", {"metadata": {"namespace": "team", "name": "pod", "annotations": {PROFILE: annotation}}}
        )
        words = "explain", "pod", "-n", "team", f"--kubeconfig={api.kubeconfig}"
        return " ".join(fairslice(*words).stdout.partition("\nProfile ")[2].split()), as_json(*words)

    known = Profile(category="narrow", demand=0.9, width=0.2)
    annotation = StoredProfiles(workload="Deployment/web", containers={"main": known, "gone": known}).text()
    text, found = explained(None, annotation)
    assert text == (
        "(container main, remembered from Deployment/web) Narrow: its kernels leave room for others beside "
        "them. Alone it would keep a GPU busy for 90% of the time, on 20% of the multiprocessors."
    )
    assert [(each["container"], each["profile"]["width"]) for each in found["remembered"]] == [("main", 0.2)]
    assert explained(None, "{changed by its owner")[0] == ""

    measured = Profile(category="bursty", demand=0.4, kernel_seconds=0.00025, burst_seconds=0.2, slowdown=1.5)
    text, found = explained(measured, annotation)
    assert text.endswith(
        "40% of the time. Its kernels take 250 us on average, in bursts of 200 ms. Among its neighbours its "
        "work takes 1.5 times as long."
    )
    assert (found["remembered"], found["containers"][0]["profile"]["category"]) == ([], "bursty")


BURSTS = """
import sys, time
from fairslice.sim.workload import Gpu
gpu, kernels = Gpu(), int(sys.argv[1])
while True:
    for _ in range(kernels):
        gpu.launch(5_000_000, None, 1000)
    gpu.synchronize()
    time.sleep(0.3)
"""


@pytest.mark.slow
@pytest.mark.in_full
def test_real_programs_that_share_gpus_get_their_categories(node):
    where, spin = f"--agent=127.0.0.1:{node.port}", (*WORKLOAD, "--kernel-us=5000")
    programs = {
        "saturating": (0, (*spin, "--multiprocessors=1000")),
        "narrow": (0, (*spin, "--multiprocessors=4")),
        "bursty": (1, (sys.executable, "-c", BURSTS, "40")),
        "light": (1, (sys.executable, "-c", BURSTS, "1")),
    }
    for name, (gpu, command) in programs.items():
        node.tenant(f"--memory 1Gi --gpu {gpu} --name {name}", *command)

    def profile_of(name):
        known = fairslice("explain", name, where).exit_code == 0
        return known and as_json("explain", name, where)["containers"][0]["profile"]

    found = {name: wait_until(f"{name} has a profile", lambda n=name: profile_of(n)) for name in programs}
    assert [each["category"] for each in found.values()] == list(programs), found
    assert found["saturating"]["kernel_seconds"] == approx(0.005, rel=0.2)
    assert found["saturating"]["slowdown"] == approx(2, rel=0.2)
    assert found["bursty"]["burst_seconds"] == approx(0.2, rel=0.3)
