"""Makes the cluster say and do what the latest pass decided.

Most of what a pass wants is not written before the next, so a write's body is made only when it is sent.
"""

import asyncio
import contextlib
import functools
from collections import Counter
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Any

from fairslice.controller.cluster_cache import ClusterCache
from fairslice.controller.extender import Extender
from fairslice.controller.pool_status import status_writes
from fairslice.controller.pools import PoolController
from fairslice.core.allocation.plans import PLAN, PodPlan
from fairslice.core.pools.model import Eviction, PoolPod
from fairslice.core.requests.request import POOL, PREFIX
from fairslice.core.scheduling.objects import ADMITTED, PodInfo
from fairslice.core.scheduling.promises import PROMISE
from fairslice.core.units import SECOND
from fairslice.kube import events
from fairslice.kube.api import STRATEGIC_MERGE, Api, Object, pod_path
from fairslice.kube.writer import RateLimitedWriter, Wanted

# The scheduler tries each unschedulable pod again and again. So of those that wait only for room, just the
# first in each pool's queue are let through the gate for an autoscaler to see.
SHOWN_UNSCHEDULABLE = 100
NOTES_A_PASS = 200  # more than can be written before the next
RETRIED_AT = PREFIX + "retried-at"
_LET_IN = ("Admitted", "its pool has let it start")


class DecisionApplier:
    def __init__(self, api: Api, cluster: ClusterCache, pools: PoolController, extender: Extender) -> None:
        self.evictions = Counter[str]()  # by the victim's pool
        self._api, self._cluster, self._pools, self._extender = api, cluster, pools, extender
        # What only informs has lanes of its own, of at most 20 and 5 writes a second.
        self._deeds, self._notes, self._statuses = (
            RateLimitedWriter(16),
            RateLimitedWriter(2, 0.1),
            RateLimitedWriter(1, 0.2),
        )

    async def run(self) -> None:
        await asyncio.gather(self._deeds.run(), self._notes.run(), self._statuses.run())

    def catch_up(self, may_act: bool) -> None:
        self._deeds.want(
            [*self._evictions(), *self._promises_and_gates(), *self._retries()] if may_act else ()
        )
        self._notes.want([*self._plans(), *self._reasons()] if may_act else ())
        self._statuses.want(
            status_writes(self._api, self._cluster, self._pools.decisions.statuses) if may_act else ()
        )

    def _workloads(self) -> Iterator[tuple[str, PodInfo]]:
        """Those of the pass that are still there."""
        pools, workloads = self._pools, self._cluster.cache.pods
        return ((uid, workloads[uid]) for uid in (*pools.pods, *pools.snapshots.invalid) if uid in workloads)

    async def _patch(self, workload: PodInfo, change: Object, subresource: str = "") -> None:
        # The UID keeps it from a successor of the same name.
        body = {**change, "metadata": {**change.get("metadata", {}), "uid": workload.uid}}
        path = pod_path(workload.pod.namespace, workload.pod.name) + subresource
        await self._api.patch(path, body, STRATEGIC_MERGE)

    def _promises_and_gates(self) -> Wanted:
        """Either change also has the scheduler try the pod again."""

        async def store(workload: PodInfo, text: str | None, ungate: bool) -> None:
            gates = {"spec": {"schedulingGates": [{"name": POOL, "$patch": "delete"}]}} if ungate else {}
            await self._patch(workload, {"metadata": {"annotations": {PROMISE: text}}, **gates})

        pools = self._pools
        let_through, shown = set(pools.decisions.ready), Counter[str]()
        for uid, wait in sorted(pools.decisions.waits.items(), key=lambda entry: entry[1].place or 0):
            if wait.only_for_room and uid not in let_through and shown[wait.pool] < SHOWN_UNSCHEDULABLE:
                let_through.update(pools.gang_mates(uid))
                shown[wait.pool] += 1
        for uid in pools.snapshots.need_offers:
            let_through.update(pools.gang_mates(uid) if uid in pools.decisions.would_evict else ())
        for uid, workload in self._workloads():
            ungate = POOL in workload.gates and uid in let_through
            if ungate or not pools.is_stored(uid):
                content = pools.promise_text(uid), ungate
                yield uid, content, functools.partial(store, workload, *content)

    def _retries(self) -> Wanted:
        async def prompt(workload: PodInfo) -> None:
            self._extender.forget(workload.uid)  # before the scheduler can ask, and be turned away anew
            annotations = {RETRIED_AT: datetime.now(UTC).isoformat()}
            await self._patch(workload, {"metadata": {"annotations": annotations}})

        for uid in self._extender.second_thoughts():
            yield (RETRIED_AT, uid), None, functools.partial(prompt, self._cluster.cache.pods[uid])

    def _evictions(self) -> Wanted:
        """Nobody is evicted until the next leader could find out for whom."""
        pools, workloads = self._pools, self._cluster.cache.pods
        is_on_record = functools.cache(lambda taker: all(map(pools.is_stored, pools.gang_mates(taker))))
        for eviction in pools.decisions.evictions:
            if eviction.victim in workloads and (eviction.taker is None or is_on_record(eviction.taker)):
                victim, pool = workloads[eviction.victim], pools.pods[eviction.victim].pool
                taker = (workloads[eviction.taker], pools.pods[eviction.taker]) if eviction.taker else None
                yield (
                    ("evict", victim.uid),
                    None,
                    functools.partial(self._evict, eviction, victim, pool, taker),
                )

    async def _evict(
        self, eviction: Eviction, victim: PodInfo, pool: str, taker: tuple[PodInfo, PoolPod] | None
    ) -> None:
        pod, grace_s = victim.pod, min(victim.grace_s, self._pools.settings.longest_grace_ns // SECOND)
        remove = events.delete if eviction.despite_budgets else events.evict
        async with contextlib.AsyncExitStack() as stack:
            if victim.is_counted_by_job:
                if not eviction.despite_budgets:  # a pod that stays must go on being counted
                    await events.evict(self._api, pod.namespace, pod.name, pod.uid, dry_run=True)
                await stack.enter_async_context(
                    events.uncounted_by_job(self._api, pod.namespace, pod.name, pod.uid)
                )
            await remove(self._api, pod.namespace, pod.name, pod.uid, grace_s)
        self.evictions[pool] += 1
        by = f" for pod {taker[0]} of pool {taker[1].pool} (priority {taker[1].priority})" if taker else ""
        by += ", which has waited too long for a disruption budget" * eviction.despite_budgets
        about = events.about_pod(pod.namespace, pod.name, pod.uid)
        await events.write_event(self._api, about, "Preempted", f"evicted{by}: {eviction.cause.value}")

    def _plans(self) -> Wanted:
        """A running pod's plan is how its pool's weight reaches the node, and its gang's past the next
        leader."""

        async def amend(workload: PodInfo, plan: PodPlan, changes: dict[str, Any]) -> None:
            text = plan.model_copy(update=changes).text()
            await self._patch(workload, {"metadata": {"annotations": {PLAN: text}}})

        cache, statuses = self._cluster.cache, self._pools.decisions.statuses
        for uid, pod in self._pools.pods.items():
            plan, pool_status = cache.plans.get(uid), statuses.get(pod.pool)
            if not (plan and pool_status and cache.pods[uid].node):
                continue
            succeeded = cache.gang_successes.deleted.get(pod.gang.name) if pod.gang else None
            content = pod.pool, pool_status.node_weight, succeeded or None
            if (plan.pool, plan.pool_weight, plan.gang_succeeded) != content:
                changes = dict(zip(("pool", "pool_weight", "gang_succeeded"), content, strict=True))
                yield ("plan", uid), content, functools.partial(amend, cache.pods[uid], plan, changes)

    def _reasons(self) -> Wanted:
        """A new reason goes before a new place, and the head of a queue before its tail."""

        async def tell(workload: PodInfo, reason: str, message: str) -> None:
            status, now = str((reason, message) == _LET_IN), events.timestamp()
            condition = {"status": status, "reason": reason, "message": message, "lastTransitionTime": now}
            await self._patch(
                workload, {"status": {"conditions": [{"type": ADMITTED, **condition}]}}, "/status"
            )

        pools, workloads, outdated = self._pools, self._cluster.cache.pods, []
        for uid, workload in self._workloads():
            told, wait = workload.told, pools.decisions.waits.get(uid)
            if uid in pools.snapshots.invalid:
                truth = "InvalidRequest", pools.snapshots.invalid[uid]
            else:
                truth = (wait.reason.value, wait.message) if wait else _LET_IN
            if told != truth and (told or truth != _LET_IN):
                outdated.append(
                    (told is not None and told[0] == truth[0], (wait and wait.place) or 0, uid, truth)
                )
        for *_, uid, truth in sorted(outdated)[:NOTES_A_PASS]:
            yield uid, truth, functools.partial(tell, workloads[uid], *truth)
