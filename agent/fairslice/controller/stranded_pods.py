"""Has a plain pod made again if it waits for NVIDIA's plugin while our nodes could run it, or the reverse."""

import functools
import time

from fairslice.controller.config import ControllerConfig
from fairslice.core.requests.request import SERVED_BY
from fairslice.core.scheduling.cache import SchedulerCache
from fairslice.core.scheduling.objects import PodInfo
from fairslice.core.scheduling.plain_pods import Room, Side
from fairslice.kube import events
from fairslice.kube.api import Api
from fairslice.kube.writer import RateLimitedWriter, Wanted

INTERVAL_S = 2.0
# Others, such as Argo's Workflow, take a deleted pod for a failed step.
REPLACING_OWNERS = ("ReplicaSet", "ReplicationController", "StatefulSet", "Job")
_NODES = {"fairslice": "a node of fairslice's", "nvidia": "a node with NVIDIA's plugin"}


class StrandedPods:
    def __init__(self, api: Api, cache: SchedulerCache, config: ControllerConfig) -> None:
        self.writer = RateLimitedWriter(1, 0.1)
        self._api, self._cache, self._config = api, cache, config
        self._since_s: dict[str, float] = {}
        self._told: set[str] = set()
        self._due_s = 0.0

    def catch_up(self, may_act: bool) -> None:
        if not (may_act and {"nvidia", "hami"}.intersection(self._config.translate)):
            self.writer.want(())
        elif time.monotonic() >= self._due_s:
            self._due_s = time.monotonic() + INTERVAL_S
            self.writer.want(list(self._writes()))

    def _writes(self) -> Wanted:
        cache, now_s = self._cache, time.monotonic()
        unschedulable = map(cache.pods.__getitem__, cache.index.unschedulable)
        waits = any(each.nvidia_gpus or SERVED_BY in each.pod.labels for each in unschedulable)
        stranded = list(Room(cache, self._config.added_tolerations).stranded()) if waits else []
        self._since_s = {p.uid: self._since_s.get(p.uid, now_s) for p, _ in stranded if p.unschedulable}
        self._told = {uid for uid in self._told if uid in cache.pods}
        for workload, side in stranded:
            has_lasted = now_s - self._since_s.get(workload.uid, now_s) >= self._config.stranded_seconds
            if has_lasted and workload.uid not in self._told:
                yield workload.uid, None, functools.partial(self._free, workload, side)

    async def _free(self, workload: PodInfo, side: Side) -> None:
        pod, message = workload.pod, f"It could run on {_NODES[side]}, but a pod's request cannot change"
        if workload.owner_kind in REPLACING_OWNERS:
            if not await events.delete_unbound(self._api, pod.namespace, pod.name, pod.uid):
                return
            message += f", so it was deleted for its {workload.owner_kind} to make it again."
        else:
            message += ": delete it, and create it again."
        await events.write_event(
            self._api, events.about_pod(pod.namespace, pod.name, pod.uid), "Stranded", message
        )
        self._told.add(workload.uid)
