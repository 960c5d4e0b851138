"""The controller books growth against the GPU and the pool."""

from dataclasses import replace

import pytest

from fairslice.controller import resizes as module
from fairslice.controller.resizes import ResizeController
from fairslice.core.allocation.granted import GRANTED
from fairslice.core.placement.model import WHOLE_PPM
from fairslice.core.reports.node_reports import TenantReport
from fairslice.core.scheduling.cycle import SchedulingCycle
from tests.controller.test_passes import Rig
from tests.core.pools.objects import pool
from tests.core.scheduling.test_cache import add_node, bound, report

RESIZE = "fairslice.io/gpu-memory-resize"


class Resizing(Rig):
    """One node, with one GPU of 64 slices."""

    def __init__(self, *pools, **card):
        super().__init__(*pools)
        self.card = card
        add_node(self.cache, "n", card)
        self.show()
        self.resizes = ResizeController(self, self.view, self.pools)

    def show(self, resizes=True, **slices):
        tenants = [
            TenantReport(pod_uid=uid, container="main", slices=n, time_share=0) for uid, n in slices.items()
        ]
        found = report("n", self.card | {"tenants": tenants})
        self.cache.set_report("n", found.model_copy(update={"resizes": resizes}))

    def start(self, name, slices=16, **changes):
        self.add(name, slices)
        self.cache.set_pod(
            name, replace(bound(self.cache, SchedulingCycle(self.cache, name, 0), "n"), **changes)
        )

    def annotate(self, name, key, text):
        workload = self.cache.pods[name]
        annotations = {k: v for k, v in (workload.pod.annotations | {key: text}).items() if v}
        self.cache.set_pod(name, replace(workload, pod=replace(workload.pod, annotations=annotations)))

    def settle(self):
        for _ in range(3):
            self.decide()
            self.resizes.catch_up(True)
        for uid, granted in list(self.cache.unseen_grants.items()):
            self.annotate(uid, GRANTED, granted.text())

    def ask(self, name, size):
        self.annotate(name, RESIZE, size)
        self.settle()
        granted = self.cache.granted(name)
        return granted.refusals.get("main") or granted.slices.get("main")

    @property
    def free_slices(self):
        (free,) = self.cache.placer.cluster.free_slices_on("n").values()
        return free


def test_growth_takes_free_memory_but_no_time_and_is_granted_once_there_is_room():
    rig = Resizing()
    rig.start("a")
    rig.start("b")
    assert (rig.ask("a", "10Gi"), rig.free_slices) == (40, 8)
    assert rig.cache.placer.cluster.free_time_ppm.max() == WHOLE_PPM // 2
    assert "too little memory" in rig.ask("b", "8Gi")
    rig.cache.set_pod("a", None)
    assert (rig.ask("b", "8Gi"), rig.free_slices, rig.cache.unseen_grants) == (32, 32, {})


def test_a_booking_falls_only_once_the_node_has_shrunk_the_container(monkeypatch):
    rig = Resizing()
    rig.start("a")
    rig.show(a=16)
    assert [rig.ask("a", "12Gi"), rig.ask("a", "6Gi")] == [48, 48]  # the node may be about to grow it
    rig.show(a=48)
    monkeypatch.setattr(module, "REPORT_PATIENCE_S", 0)
    assert rig.ask("a", "6Gi") == 48
    rig.show(a=24)
    assert rig.ask("a", "6Gi") == 24
    rig.show(a=16)
    assert (rig.ask("a", None), rig.free_slices) == (None, 48)
    assert GRANTED not in rig.cache.pods["a"].pod.annotations


def test_a_report_of_an_earlier_shrink_does_not_end_a_booking():
    rig = Resizing()
    rig.start("a")
    rig.ask("a", "12Gi")
    rig.show(a=48)
    for size in None, "12Gi", None:
        rig.ask("a", size)
    rig.show(a=16)
    assert rig.ask("a", None) == 48


def test_growth_from_before_there_was_a_controller_is_booked_though_the_pool_would_refuse_it():
    rig = Resizing(pool("a", namespaces=["a"], maximum=0.5))
    rig.start("a")
    rig.show(a=48)
    assert (rig.ask("a", "12Gi"), rig.free_slices) == (48, 16)
    assert ("maximum" in rig.ask("a", "13Gi"), rig.free_slices) == (True, 16)


def test_a_pool_is_charged_and_two_growths_do_not_spend_the_same_headroom():
    rig = Resizing(pool("a", namespaces=["a"], maximum=0.75))
    for name in ("a1", "a2"):
        rig.start(name)
        rig.annotate(name, RESIZE, "8Gi")
    answers = [rig.ask(name, "8Gi") for name in ("a1", "a2")]
    assert set(answers) == {32, "it would exceed the maximum of pool a"}
    assert rig.decide().statuses["a"].in_use_gpus == 0.75


def test_work_that_is_not_preemptible_grows_only_within_the_guarantee_and_evicts_nobody():
    rig = Resizing(pool("a", namespaces=["a"], guarantee=0.5), pool("b", namespaces=["b"]))
    rig.start("a", priority=100)
    assert "guarantee of pool a" in rig.ask("a", "9Gi")
    rig.start("b", 40)
    assert "too little memory" in rig.ask("a", "8Gi")
    assert not rig.decide().evictions


def test_room_that_is_promised_to_a_waiting_pod_is_not_free():
    rig = Resizing(pool("a", namespaces=["a"]))
    rig.start("a")
    rig.add("a-next", 40)
    assert "too little memory" in rig.ask("a", "8Gi")


@pytest.mark.parametrize("cause", ["MPS", "elastic.resize", "ResourceQuota"])
def test_nothing_is_booked_that_the_node_or_a_quota_would_not_allow(cause):
    rig = Resizing(sharing="mps" if cause == "MPS" else "turns")
    rig.show(resizes=cause != "elastic.resize")
    rig.view.quotas.items = {"quota": "a"} if cause == "ResourceQuota" else {}
    rig.start("a")
    assert (cause in rig.ask("a", "8Gi"), rig.free_slices) == (True, 48)


def test_a_leader_that_steps_down_forgets_what_it_has_not_stored():
    rig = Resizing()
    rig.start("a")
    rig.annotate("a", RESIZE, "8Gi")
    rig.resizes.catch_up(True)
    assert rig.free_slices == 32
    rig.resizes.catch_up(False)
    assert rig.free_slices == 48
