"""Answers pods' requests for a resize. It runs between passes, so that no promise is made of the same
room."""

import functools
import time

from fairslice.controller.cluster_cache import ClusterCache
from fairslice.controller.pools import PoolController
from fairslice.core.allocation.granted import GRANTED, Granted
from fairslice.core.allocation.plans import Place
from fairslice.core.reports.node_reports import GpuReport
from fairslice.core.scheduling import resizes
from fairslice.core.scheduling.cache import type_of
from fairslice.core.scheduling.objects import PodInfo
from fairslice.kube.api import STRATEGIC_MERGE, Api, pod_path
from fairslice.kube.writer import RateLimitedWriter

# A node's report may be older than its latest growth, so a booking falls only this long after a request.
REPORT_PATIENCE_S = 15.0
_ROUNDING_GPUS = 1e-5


class ResizeController:
    def __init__(self, api: Api, cluster: ClusterCache, pools: PoolController) -> None:
        self.writer = RateLimitedWriter(4)
        self._api, self._cluster, self._cache, self._pools = api, cluster, cluster.cache, pools
        self._asked: dict[str, tuple[object, float]] = {}  # by UID: its request, and since when
        self._spent: object = None  # the pass whose headroom a growth has taken from

    def catch_up(self, may_act: bool) -> None:
        cache, now_s = self._cache, time.monotonic()
        uids = cache.index.resizing | cache.unseen_grants.keys() if may_act else ()
        self._asked = {uid: self._request_of(cache.pods[uid], now_s) for uid in uids}
        for uid in () if may_act else list(cache.unseen_grants):
            cache.grant(uid, None)
        for uid in sorted(uids, key=lambda uid: self._asked[uid][1]):
            self._answer(cache.pods[uid], now_s)
        self.writer.want(
            (uid, each.text(), functools.partial(self._store, cache.pods[uid], each))
            for uid, each in cache.unseen_grants.items()
        )

    def _request_of(self, workload: PodInfo, now_s: float) -> tuple[object, float]:
        sizes = [resizes.wanted_slices(workload.pod, name) for name in workload.pod.containers]
        known = self._asked.get(workload.uid)
        return known if known and known[0] == sizes else (sizes, now_s)

    def _answer(self, workload: PodInfo, now_s: float) -> None:
        """Each container's answer is booked before the next is judged."""
        cache, uid = self._cache, workload.uid
        for index, place in enumerate(cache.places_of(uid, with_growth=False)):
            for container in place.containers:
                if (wanted := resizes.wanted_slices(workload.pod, container)) is None:
                    continue
                before, first = cache.granted(uid), resizes.first_slices(workload.pod, place, container)
                booked, refusal = max(before.slices.get(container, 0), first), ""
                reported = resizes.reported_slices(cache.reports.get(workload.node), uid, container)
                if wanted > max(booked, reported):
                    found = self._refusal(workload, cache.places_of(uid)[index], wanted - booked)
                    if found is None:
                        self._cluster.changed.set()
                        continue
                    if not (refusal := found):
                        booked, self._spent = wanted, self._pools.decisions
                elif reported and now_s - self._asked[uid][1] >= REPORT_PATIENCE_S:
                    booked = wanted
                booked = max(booked, reported)
                after = before.with_answer(container, booked * (booked > first), refusal, wanted)
                if after != before:
                    cache.grant(uid, after)
                    self._cluster.changed.set()

    def _refusal(self, workload: PodInfo, place: Place, more: int) -> str | None:
        """Empty if it may grow, and None if only the next pass can tell."""
        report = self._cache.reports.get(workload.node)
        if refusal := resizes.node_refusal(report, place):
            return refusal
        if workload.pod.namespace in self._cluster.quotas.items.values():
            return resizes.QUOTA_REFUSAL
        gpus = [gpu for gpu in report.gpus if gpu.uuid in place.gpus] if report else []
        if not resizes.fits(place, more, gpus, self._cache.placer.cluster.free_slices_on(workload.node)):
            return resizes.NO_ROOM
        return (
            self._pool_refusal(workload.uid, resizes.extra_gpus(place, more, gpus), gpus)
            if self._cluster.policy
            else ""
        )

    def _pool_refusal(self, uid: str, extra_gpus: float, gpus: list[GpuReport]) -> str | None:
        pod, decisions = self._pools.pods.get(uid), self._pools.decisions
        if not pod or decisions is self._spent or pod.pool not in decisions.statuses:
            return None
        for gpu in gpus:
            if not (headroom := decisions.statuses[pod.pool].headroom.get(type_of(gpu))):
                return resizes.NO_ROOM
            if extra_gpus > headroom.preemptible_gpus + _ROUNDING_GPUS:
                return f"it would exceed the maximum of pool {pod.pool}"
            if not pod.is_preemptible and extra_gpus > headroom.non_preemptible_gpus + _ROUNDING_GPUS:
                return f"it is not preemptible, and would exceed the guarantee of pool {pod.pool}"
        return ""

    async def _store(self, workload: PodInfo, granted: Granted) -> None:
        metadata = {"uid": workload.uid, "annotations": {GRANTED: granted.text()}}
        await self._api.patch(
            pod_path(workload.pod.namespace, workload.pod.name), {"metadata": metadata}, STRATEGIC_MERGE
        )
