"""Runs passes over the pools, and answers the extender from the latest.

A pass decides in a thread, so that the webhook goes on answering. No bind may be booked between its snapshot
and its promises, so the extender waits. Other news of that time counts as having come just after the pass,
whose decisions may therefore name pods that have gone.

What it decided is written out bit by bit; each pass works out anew what is still to write, so nothing is lost
with a leader.
"""

import asyncio
import contextlib
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from fairslice.controller.cluster_cache import ClusterCache
from fairslice.controller.snapshots import Snapshots, is_pool_work, needs_a_pass
from fairslice.core.accounting.bills import Loans, Payer
from fairslice.core.errors import InputError
from fairslice.core.pools.decide import decide
from fairslice.core.pools.model import Decisions, PoolPod, Promise, Settings, Snapshot
from fairslice.core.requests.request import GANG
from fairslice.core.scheduling.cache import Placements
from fairslice.core.scheduling.objects import PodInfo
from fairslice.core.scheduling.promises import PROMISE, promise_text, stored_promise
from fairslice.core.units import SECOND

# Time-outs and schedules need a pass even when nothing has changed.
IDLE_INTERVAL_S = 2.0
# After a pass the loop is left to others for this many times as long, and at least for the shortest rest.
REST_FACTOR, SHORTEST_REST_S = 3, 0.1
# The scheduler's cache can lag ours, so its refusal of a promised node is believed only once it has lasted.
BELIEVE_REFUSAL_S = 5.0

_KEPT = "kept for large work"


class _Made(NamedTuple):
    promise: Promise
    text: str  # kept, as each pass compares it with every pod's annotation


class PoolController:
    """`pods` and `decisions` are those of the latest pass. Promises are by UID, and may not be stored yet."""

    def __init__(self, cluster: ClusterCache, settings: Settings, loans: Loans) -> None:
        self.settings = settings
        self.loans = loans
        self.snapshots = Snapshots(cluster, settings)
        self.pods: dict[str, PoolPod] = {}
        self.decisions = Decisions()
        self.accepted: set[str] = set()  # the scheduler has found them a node since their promise was made
        self.pass_s = 0.0
        self._cluster = cluster
        self._promises: dict[str, _Made] = {}
        self._gangs: dict[str, list[str]] = {}
        self._refusals: dict[str, tuple[float, frozenset[str]]] = {}
        self._measured_at_ns = 0
        self._fresh_starts = 0
        self._deciding = asyncio.Lock()

    def start_afresh(self) -> None:
        """Another replica may have led, so only what is stored counts."""
        for key in [*self._promises, _KEPT]:
            self._cluster.cache.hold(key, ())
        self.pods, self.decisions, self._measured_at_ns = {}, Decisions(), 0
        self._promises, self._gangs, self._refusals = {}, {}, {}
        self.snapshots.invalid, self.accepted = {}, set()
        self._fresh_starts += 1

    @property
    def has_decided(self) -> bool:
        return bool(self._measured_at_ns)

    async def run(self, may_act: Callable[[], bool], on_pass: Callable[[], None]) -> None:
        changed = self._cluster.changed
        while True:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(IDLE_INTERVAL_S if self.has_decided else SHORTEST_REST_S):
                    await changed.wait()
            changed.clear()
            began_s = time.monotonic()
            if may_act():
                await self.make_pass(time.time_ns())
            # Not as of its beginning: a scrape since then has billed the time up to itself.
            self.loans.change(self._borrowed_gpus() if may_act() else (), time.monotonic())
            on_pass()
            self.pass_s = time.monotonic() - began_s
            await asyncio.sleep(max(SHORTEST_REST_S, REST_FACTOR * self.pass_s))

    # For the extender

    async def between_passes(self) -> None:
        """That holds until the caller next yields."""
        async with self._deciding:
            pass

    def promised(self, workload: PodInfo) -> Placements:
        """The place that a pod may take now; empty if it needs no leave. Raises InputError while it waits."""
        uid, cache = workload.uid, self._cluster.cache
        if not is_pool_work(workload) or not (self._cluster.policy or workload.pod.labels.get(GANG)):
            return ()
        placements = self._promises[uid].promise.placements if uid in self._promises else ()
        if (
            uid in self.decisions.ready
            and tuple(each.request for each in placements) == cache.demand(uid).parts
        ):
            return placements
        wait = self.decisions.waits.get(uid)
        raise InputError(
            self.snapshots.invalid.get(uid) or (wait.message if wait else "it is yet to be queued")
        )

    def note_offer(self, uid: str, names: frozenset[str] | None) -> None:
        """The scheduler accepts only these nodes, and the pod fits none. None: it does fit one."""
        if names is None:
            self._refusals.pop(uid, None)
        else:
            self._refusals[uid] = self._refusals.get(uid, (time.monotonic(),))[0], names

    def update_offer(self, uid: str, names: frozenset[str]) -> None:
        """A refusal is never forgotten, or the pod would evict again where it cannot go. But it can widen."""
        if uid in self._refusals:
            self.note_offer(uid, names)
        if uid in self.decisions.would_evict and self.snapshots.offers.get(uid) != names:
            self._cluster.changed.set()
        self.snapshots.offers[uid] = names

    def gang_mates(self, uid: str) -> list[str]:
        """The members of its gang that wait or are bound, or else the pod alone."""
        pod = self.pods.get(uid)
        return self._gangs[pod.gang.name] if pod and pod.gang else [uid]

    def promise_text(self, uid: str) -> str | None:
        return self._promises[uid].text if uid in self._promises else None

    def is_stored(self, uid: str) -> bool:
        workload = self._cluster.cache.pods.get(uid)
        return workload is not None and workload.pod.annotations.get(PROMISE) == self.promise_text(uid)

    # A pass

    async def make_pass(self, now_ns: int) -> None:
        async with self._deciding:
            if not (snapshot := self._snapshot(now_ns)):
                self.start_afresh()
            else:
                fresh_starts = self._fresh_starts
                decisions = await asyncio.to_thread(decide, snapshot)
                if fresh_starts != self._fresh_starts:
                    return
                self._adopt(snapshot, decisions)
            self._measured_at_ns = now_ns

    def _snapshot(self, now_ns: int) -> Snapshot | None:
        """None if there is nothing to decide."""
        cluster, cache, now_s = self._cluster, self._cluster.cache, time.monotonic()
        measured = {name: each.measured_gpus for name, each in self.decisions.statuses.items()}
        if not self.has_decided:
            self._recall_promises()
            measured = {
                each["metadata"]["name"]: each.get("status", {}).get("measured", 0)
                for each in cluster.pools.items.values()
            }
        live = (each for each in cache.pods.values() if not each.pod.ended)
        if not (cluster.policy or self._promises or any(map(needs_a_pass, live))):
            return None

        self._refusals = {u: each for u, each in self._refusals.items() if u in cache.pods}
        offered = {
            u: names for u, (at_s, names) in self._refusals.items() if now_s - at_s > BELIEVE_REFUSAL_S
        }
        snapshot = self.snapshots.take(
            now_ns, {u: each.promise for u, each in self._promises.items()}, offered
        )
        return replace(
            snapshot,
            measured_gpus=measured,
            measured_at_ns=self._measured_at_ns or now_ns - SECOND,
            owed_since_ns=self.decisions.owed_since_ns,
        )

    def _adopt(self, snapshot: Snapshot, decisions: Decisions) -> None:
        self.decisions = decisions
        self.pods, self._gangs = {pod.key: pod for pod in snapshot.pods}, defaultdict(list)
        for pod in snapshot.pods:
            if pod.gang:
                self._gangs[pod.gang.name].append(pod.key)

        void = {uid: None for uid in self._promises if uid not in self.pods or not self.pods[uid].promise}
        for uid, promise in (void | decisions.promises).items():
            self._set_promise(uid, promise)
        self._cluster.cache.hold(_KEPT, tuple(decisions.kept))

    def _borrowed_gpus(self) -> list[tuple[Payer, float]]:
        known = self._cluster.cache.pods
        return [
            (Payer(known[uid].pod.namespace, self.pods[uid].pool), gpus)
            for uid, gpus in self.decisions.borrowed_gpus.items()
            if uid in known
        ]

    def _recall_promises(self) -> None:
        cache = self._cluster.cache
        for uid, workload in cache.pods.items():
            if PROMISE in workload.pod.annotations and not workload.pod.ended:
                with contextlib.suppress(InputError):
                    self._set_promise(uid, stored_promise(workload.pod, cache.demand(uid).parts))

    def _set_promise(self, uid: str, promise: Promise | None) -> None:
        cache = self._cluster.cache
        self.accepted.discard(uid)
        if promise:
            self._promises[uid] = _Made(promise, promise_text(promise))
        else:
            self._promises.pop(uid, None)
        waits = uid in cache.pods and not cache.pods[uid].node
        cache.hold(uid, promise.placements if promise and waits else ())
