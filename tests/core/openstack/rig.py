"""Books with nodes and pods in them."""

import itertools
from datetime import UTC, datetime

from fairslice.core.allocation.plans import PLAN, Place, PodPlan
from fairslice.core.placement.placer import POLICIES, Placer
from fairslice.core.reports.node_reports import GpuReport, NodeReport, OpenStackMachine
from fairslice.core.requests.pods import Container, Pod
from fairslice.core.scheduling.cache import SchedulerCache
from fairslice.core.scheduling.objects import NodeInfo, PodInfo

CARD_SLICES = 64

_numbers = itertools.count()


def new_books(policy="pack"):
    return SchedulerCache(Placer(POLICIES[policy]()))


def add_node(cache, name, gpus=1, healthy=True, host=None):
    cards = [
        GpuReport(uuid=f"{name}-{number}", model="NVIDIA T4", slices=CARD_SLICES, healthy=healthy)
        for number in range(gpus)
    ]
    cache.set_host(name, NodeInfo(name, 64_000, 65_536, gpus * CARD_SLICES))
    machine = OpenStackMachine(host=host) if host else None
    cache.set_report(name, NodeReport(reported_at=datetime.now(UTC), gpus=cards, machine=machine))


def add_pod(cache, namespace, node="", slices=8, time_ppm=None, owner=""):
    """With a node, it is bound to that one's first card. Returns its UID."""
    uid = f"pod-{next(_numbers)}"
    place = Place(containers=["main"], gpus=[f"{node}-0"], slices=slices, time_ppm=time_ppm)
    annotations = {PLAN: PodPlan(places=[place]).text()} if node else {}
    pod = Pod(namespace, uid, uid, {"main": Container(slices)}, annotations)
    cache.set_pod(uid, PodInfo(pod, node, owner=owner))
    return uid
