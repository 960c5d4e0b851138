"""Makes the cluster say and do what the latest pass decided.

Most of what a pass wants is not written before the next, so a write's body is made only when it is sent.
"""

import asyncio
import contextlib
import functools
import itertools
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator
from datetime import UTC, datetime
from typing import Any

from fairslice.controller.cluster_cache import ClusterCache
from fairslice.controller.extender import Extender
from fairslice.controller.pool_status import status_writes
from fairslice.controller.pools import PoolController
from fairslice.core.allocation.plans import PLAN, PodPlan
from fairslice.core.pools.model import Eviction, EvictionCause, PoolPod
from fairslice.core.requests.request import POOL, PREFIX
from fairslice.core.scheduling.objects import ADMITTED, IDLE, PodInfo
from fairslice.core.scheduling.promises import PROMISE
from fairslice.core.units import SECOND, format_duration
from fairslice.kube import events
from fairslice.kube.api import STRATEGIC_MERGE, Api, Object, pod_path
from fairslice.kube.writer import RateLimitedWriter, Wanted, Write

NOTES_A_PASS = 200  # more than can be written before the next
PODS_LOOKED_OVER = 1000  # for outdated notes after each pass, beside those that have changed
RETRIED_AT = PREFIX + "retried-at"
_Workloads = Iterable[tuple[str, PodInfo]]
_Notes = Iterator[tuple[tuple[str, str], Hashable, Write]]  # as `Wanted`, by the kind of note and the UID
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
        self._not_looked_over: list[str] = []
        self._outdated: list[str] = []  # the pods whose notes were the most urgent last time

    async def run(self) -> None:
        await asyncio.gather(self._deeds.run(), self._notes.run(), self._statuses.run())

    def catch_up(self, may_act: bool) -> None:
        self._deeds.want(
            [*self._evictions(), *self._promises_and_gates(), *self._retries()] if may_act else ()
        )
        self._notes.want(self._outdated_notes() if may_act else ())
        self._statuses.want(
            status_writes(self._api, self._cluster, self._pools.decisions.statuses) if may_act else ()
        )

    def _outdated_notes(self) -> list[tuple[Hashable, Hashable, Write]]:
        pools, successes = self._pools, self._cluster.cache.gang_successes.deleted
        left = self._not_looked_over or [*pools.pods, *pools.snapshots.invalid]
        uids = {
            *self._outdated,
            *left[-PODS_LOOKED_OVER:],
            *itertools.islice(pools.updated, PODS_LOOKED_OVER),
        }
        uids.update(
            pools.decisions.idle,
            *(pools.snapshots.gangs.get(gang, ()) for gang, count in successes.items() if count),
        )
        del left[-PODS_LOOKED_OVER:]
        workloads = list(self._workloads(uids))
        notes = [*self._plans(workloads), *self._idle_warnings(workloads), *self._reasons(workloads)]
        self._not_looked_over, self._outdated = left, [uid for (_, uid), _, _ in notes[: 2 * NOTES_A_PASS]]
        return list(notes)

    def _workloads(self, uids: Iterable[str]) -> Iterator[tuple[str, PodInfo]]:
        """Those that are of the pass, and still there."""
        pods, invalid, workloads = self._pools.pods, self._pools.snapshots.invalid, self._cluster.cache.pods
        return ((uid, workloads[uid]) for uid in uids if uid in workloads and (uid in pods or uid in invalid))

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
        let_through = set(pools.decisions.ready)
        for uid in (
            *pools.decisions.first_for_room,
            *pools.decisions.would_evict & pools.snapshots.need_offers,
        ):
            if uid not in let_through:
                let_through.update(pools.gang_mates(uid))
        known = self._cluster.cache.pods
        gated = [uid for uid in let_through if uid in known and POOL in known[uid].gates]
        # Pods that may start go first, in the order of their creation.
        uids = sorted(
            self._workloads(pools.unstored.union(gated)),
            key=lambda each: (each[0] not in pools.unstored, each[1].created_s, each[1].pod.name),
        )
        for uid, workload in uids:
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
        is_on_record = functools.cache(
            lambda taker: taker in workloads and all(map(pools.is_stored, pools.gang_mates(taker)))
        )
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
            # An idle pod is counted, or a Job that hangs would be made again for ever.
            if victim.is_counted_by_job and eviction.cause is not EvictionCause.IDLE:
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

    def _plans(self, workloads: _Workloads) -> _Notes:
        """A running pod's plan is how its pool's weight reaches the node, and its gang's past the next
        leader."""

        async def amend(workload: PodInfo, plan: PodPlan, changes: dict[str, Any]) -> None:
            text = plan.model_copy(update=changes).text()
            await self._patch(workload, {"metadata": {"annotations": {PLAN: text}}})

        cache, statuses = self._cluster.cache, self._pools.decisions.statuses
        for uid, workload in workloads:
            pod, plan = self._pools.pods.get(uid), cache.plans.get(uid)
            if not (pod and plan and workload.node and (pool_status := statuses.get(pod.pool))):
                continue
            succeeded = cache.gang_successes.deleted.get(pod.gang.name) if pod.gang else None
            content = pod.pool, pool_status.node_weight, succeeded or None
            if (plan.pool, plan.pool_weight, plan.gang_succeeded) != content:
                changes = dict(zip(("pool", "pool_weight", "gang_succeeded"), content, strict=True))
                yield ("plan", uid), content, functools.partial(amend, workload, plan, changes)

    async def _set_condition(
        self, workload: PodInfo, kind: str, holds: bool, reason: str, message: str
    ) -> None:
        condition = {
            "status": str(holds),
            "reason": reason,
            "message": message,
            "lastTransitionTime": events.timestamp(),
        }
        await self._patch(workload, {"status": {"conditions": [{"type": kind, **condition}]}}, "/status")

    def _idle_warnings(self, workloads: _Workloads) -> _Notes:
        """The condition's time is when the warning began, for the next leader too."""

        async def warn(workload: PodInfo, pod: PoolPod, warning_ns: int) -> None:
            message = (
                f"it has not used its GPU for {format_duration(pod.idle_ns / SECOND)}, and pool {pod.pool} "
                f"will evict it in {format_duration(warning_ns / SECOND)} unless it does"
            )
            about = events.about_pod(workload.pod.namespace, workload.pod.name, workload.uid)
            await events.write_event(self._api, about, "GPUIdle", message)
            await self._set_condition(workload, IDLE, True, "GPUIdle", message)

        idle = self._pools.decisions.idle
        for uid, workload in workloads:
            if uid in idle and workload.idle_warned_s is None:
                yield ("idle", uid), True, functools.partial(warn, workload, self._pools.pods[uid], idle[uid])
            elif uid not in idle and workload.idle_warned_s is not None and not workload.leaving_since_s:
                words = "WarningWithdrawn", "it is no longer due to be evicted for being idle"
                yield (
                    ("idle", uid),
                    False,
                    functools.partial(self._set_condition, workload, IDLE, False, *words),
                )

    def _reasons(self, workloads: _Workloads) -> _Notes:
        """A new reason goes before a new place, and the head of a queue before its tail."""
        pools, outdated = self._pools, []
        for uid, workload in workloads:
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
            workload = self._cluster.cache.pods[uid]
            yield (
                (ADMITTED, uid),
                truth,
                functools.partial(self._set_condition, workload, ADMITTED, truth == _LET_IN, *truth),
            )
