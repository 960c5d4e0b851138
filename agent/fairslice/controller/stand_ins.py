"""Keeps a stand-in for each pod that waits for room which an autoscaler cannot see."""

import contextlib
import functools
import hashlib
import heapq
import json
import time
from collections.abc import Iterator

from fairslice.controller.config import ControllerConfig
from fairslice.controller.extender import Extender
from fairslice.controller.leader_election import LeaderElection
from fairslice.controller.pools import PoolController
from fairslice.core.errors import InputError
from fairslice.core.requests.request import GPU_POD, SCHEDULER
from fairslice.core.scheduling import stand_ins
from fairslice.core.scheduling.cache import SchedulerCache
from fairslice.core.scheduling.objects import STAND_IN, PodInfo
from fairslice.kube.api import STRATEGIC_MERGE, Api, pod_path
from fairslice.kube.writer import RateLimitedWriter, Wanted

INTERVAL_S = 2.0
PATIENCE_S = 5.0  # a pod that has waited for less may only be on its way
MOST_PODS_WEIGHED, MOST_STAND_INS = 200, 50


class StandInController:
    def __init__(
        self,
        api: Api,
        cache: SchedulerCache,
        pools: PoolController,
        extender: Extender,
        election: LeaderElection,
        config: ControllerConfig,
    ) -> None:
        self.writer = RateLimitedWriter(2, 0.1)
        self._api, self._cache, self._pools, self._extender = api, cache, pools, extender
        self._election, self._config = election, config
        self._offered: dict[str, frozenset[str]] = {}  # the extender forgets a pod while it is tried again
        self._served: set[str] = set()  # the pods that have stand-ins
        self._due_s = 0.0

    def catch_up(self, may_act: bool) -> None:
        if not (may_act and self._pools.has_decided):
            self.writer.want(())
        # Once its pod is on the new node, a stand-in no longer fits there, and would bring another.
        elif time.monotonic() >= self._due_s or any(uid in self._cache.placements for uid in self._served):
            self._due_s = time.monotonic() + INTERVAL_S
            self.writer.want(list(self._writes()))

    def _writes(self) -> Wanted:
        namespace, cache = self._election.namespace, self._cache
        stand_in_pods = map(cache.pods.__getitem__, cache.index.stand_ins)
        present = {each.pod.name: each for each in stand_in_pods if each.pod.namespace == namespace}
        unplaced = (cache.pods[uid] for uid in cache.index.unschedulable if uid not in cache.placements)
        waiting = [each for each in unplaced if each.ours and self._waits_for_room(each)]
        unlabelled = (cache.pods[uid] for uid in cache.index.unlabelled if uid in cache.placements)
        wanted = dict(self._stand_ins(waiting)) if self._config.stand_ins else {}
        self._served = {workload.uid for workload, _ in wanted.values()}
        for name in present.keys() - wanted.keys():
            yield name, "delete", functools.partial(self._api.delete, pod_path(namespace, name))
        for name, (workload, spec) in wanted.items():
            if name not in present:
                yield name, "create", functools.partial(self._create, name, workload, spec)
            elif not present[name].unschedulable:
                yield name, "mark", functools.partial(self._mark, name, workload)
        for each in unlabelled if wanted else ():  # the webhook has labelled all but those from before it did
            path, labels = pod_path(each.pod.namespace, each.pod.name), {GPU_POD: "true"}
            yield each.uid, None, functools.partial(self._api.patch, path, {"metadata": {"labels": labels}})

    def _waits_for_room(self, workload: PodInfo) -> bool:
        wait = self._pools.decisions.waits.get(workload.uid)
        has_leave = wait.only_for_room if wait else workload.uid not in self._pools.snapshots.invalid
        is_live = not (workload.pod.ended or workload.leaving_since_s)
        return has_leave and is_live and workload.uses_gpu and time.time() - workload.created_s >= PATIENCE_S

    def _stand_ins(self, waiting: list[PodInfo]) -> Iterator[tuple[str, tuple[PodInfo, stand_ins.Spec]]]:
        cache, selector = self._cache, self._config.empty_group_selector
        waiting = heapq.nsmallest(MOST_PODS_WEIGHED, waiting, key=lambda each: (each.created_s, each.uid))
        known = self._offered | self._extender.turned_away
        self._offered = {each.uid: known[each.uid] for each in waiting if each.uid in known}
        hidden = stand_ins.hidden_pods(cache, waiting, self._offered) if waiting else []
        for each in hidden[:MOST_STAND_INS]:
            with contextlib.suppress(InputError):
                spec = stand_ins.for_room(cache, each, self._offered[each.uid])
                yield _name(spec, each.uid), (each, spec)
        # Pods that are alike share one, since their own requests count once the group has a node.
        for each in waiting[:MOST_STAND_INS] if selector else ():
            with contextlib.suppress(InputError):
                if stand_ins.has_no_node(cache, each):
                    spec = stand_ins.for_empty_group(cache, each, selector)
                    yield _name(spec), (each, spec)

    async def _create(self, name: str, workload: PodInfo, spec: stand_ins.Spec) -> None:
        """The Lease owns it, so that it goes when fairslice does."""
        lease = {"apiVersion": "coordination.k8s.io/v1", "kind": "Lease", "name": SCHEDULER}
        metadata = {
            "name": name,
            "labels": {STAND_IN: workload.uid},
            "ownerReferences": [lease | {"uid": self._election.lease_uid}],
        }
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}
        await self._api.create(f"/api/v1/namespaces/{self._election.namespace}/pods", pod)
        await self._mark(name, workload)

    async def _mark(self, name: str, workload: PodInfo) -> None:
        """No scheduler takes it, so we write the condition that autoscalers look for."""
        message = f"It never runs. It asks an autoscaler for a GPU node, on behalf of pod {workload}."
        condition = {"type": "PodScheduled", "status": "False", "reason": "Unschedulable", "message": message}
        path = f"{pod_path(self._election.namespace, name)}/status"
        await self._api.patch(path, {"status": {"conditions": [condition]}}, STRATEGIC_MERGE)


def _name(spec: stand_ins.Spec, uid: str = "") -> str:
    """A pod's spec cannot change, so another spec makes another pod."""
    digest = hashlib.sha256(json.dumps([uid, spec], sort_keys=True).encode()).hexdigest()
    return f"fairslice-stand-in-{digest[:12]}"
