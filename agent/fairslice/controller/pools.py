"""Runs passes over the pools, and answers the extender from the latest.

A pass decides in a thread, while the webhook and the extender go on answering. News of that time counts as
having come just after the pass, whose decisions may therefore name pods that have gone. The exception is a
place that the extender takes meanwhile, other than one that was promised: the pass cannot promise that node.

What it decided is written out bit by bit; each pass works out anew what is still to write, so nothing is lost
with a leader.
"""

import asyncio
import contextlib
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace

from fairslice.controller.cluster_cache import ClusterCache
from fairslice.controller.snapshots import Snapshots
from fairslice.core.accounting.bills import Loans, Payer, largest_loans
from fairslice.core.errors import InputError
from fairslice.core.pools.decide import Decider
from fairslice.core.pools.model import Decisions, PoolPod, Promise, Settings, Snapshot, Wait, WaitReason
from fairslice.core.requests.request import GANG
from fairslice.core.scheduling.cache import Placements
from fairslice.core.scheduling.objects import PodInfo
from fairslice.core.scheduling.promises import PROMISE, promise_text, stored_promise
from fairslice.core.units import SECOND

# Time-outs and schedules need a pass even when nothing has changed.
IDLE_INTERVAL_S = 2.0
# After a pass the loop is left to others for this many times as long, and at least for the shortest rest.
REST_FACTOR, SHORTEST_REST_S = 2, 0.1
# The scheduler's cache can lag ours, so its refusal of a promised node is believed only once it has lasted.
BELIEVE_REFUSAL_S = 5.0
# These two bound how long the event loop is held: the pods described in one go, and those started in a pass.
CHANGES_AT_A_TIME, MOST_STARTING_PODS = 100, 500

_KEPT = "kept for large work"


class PoolController:
    """`pods` and `decisions` are those of the latest pass. Promises are by UID, and may not be stored yet."""

    def __init__(self, cluster: ClusterCache, settings: Settings, loans: Loans) -> None:
        self.settings = replace(settings, most_starting_pods=MOST_STARTING_PODS)
        self.loans = loans
        self.pass_s = 0.0
        self.accepted: set[str] = set()  # the scheduler has found them a node since their promise was made
        self._cluster = cluster
        self._promises: dict[str, Promise] = {}
        self._fresh_starts = 0
        self._may_book = asyncio.Event()
        self._may_book.set()
        self._may_go_on = threading.Event()
        self._may_go_on.set()
        self.start_afresh()

    def start_afresh(self) -> None:
        """Another replica may have led, so only what is stored counts."""
        cache = self._cluster.cache
        for key in [*self._promises, _KEPT]:
            cache.hold(key, ())
        cache.changed_pods, cache.changed_reports, cache.changed_hosts = set(), set(), set()
        self.pods: dict[str, PoolPod] = {}
        self.decisions = Decisions()
        self.updated: set[str] = set()  # the pods that had changed before the latest pass
        self.unstored: set[str] = set()  # those whose annotation may differ from their promise
        self.accepted, self._promises = set(), {}
        self.snapshots = Snapshots(self._cluster, self.settings, self._promises)
        self._texts: dict[str, str] = {}  # of the promises
        self._refusals: dict[str, tuple[float, frozenset[str]]] = {}
        self._booked: dict[str, str | None] = {}  # since the last snapshot: with the node, if not as promised
        self._borrowed_gpus: list[tuple[Payer, float]] = []
        self._decider, self._measured_at_ns, self._was_overtaken = Decider(self._may_go_on.wait), 0, False
        self._fresh_starts += 1

    @property
    def has_decided(self) -> bool:
        return bool(self._measured_at_ns)

    @property
    def has_something_to_decide(self) -> bool:
        return bool(self._cluster.policy or self._promises or self._cluster.cache.index.needing_a_pass)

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
            elif len(self._cluster.cache.changed_pods) > 2 * len(self._cluster.cache.pods) + 1000:
                self.start_afresh()  # or a replica that does not lead would remember every pod that ever was
            # Not as of its beginning: a scrape since then has billed the time up to itself.
            self.loans.change(self._borrowed_gpus if may_act() else (), time.monotonic())
            on_pass()
            self.pass_s = time.monotonic() - began_s
            await asyncio.sleep(max(SHORTEST_REST_S, REST_FACTOR * self.pass_s))

    # For the extender

    def pause_pass(self) -> None:
        """Until the caller next yields. Two threads that share the interpreter each take thrice as long."""
        self._may_go_on.clear()
        asyncio.get_running_loop().call_soon(self._may_go_on.set)

    async def until_it_may_book(self) -> None:
        """That holds until the caller next yields. It is at once, unless binds made the last pass useless."""
        while not self._may_book.is_set():
            await self._may_book.wait()

    def note_booked(self, uid: str, placements: Placements) -> None:
        promised = self._promises[uid].placements if uid in self._promises else ()
        is_as_promised = [each[1:] for each in promised] == [each[1:] for each in placements]
        self._booked[uid] = self._booked.get(uid) if is_as_promised else placements[0].node

    def move_promise(self, uid: str, placements: Placements) -> None:
        """To a free place that costs its pool no more."""
        promise = self._promises[uid]
        moved = tuple(
            new._replace(request=old.request) for old, new in zip(promise.placements, placements, strict=True)
        )
        if moved != promise.placements and self._may_book.is_set():
            self.note_booked(uid, moved)
            self._set_promise(uid, promise._replace(placements=moved))
            self._cluster.changed.set()

    @property
    def models(self) -> tuple[str, ...]:
        return self._cluster.policy.models

    def promised(self, workload: PodInfo) -> Placements:
        """The place that a pod may take now; empty if it needs no leave. Raises InputError while it waits."""
        uid, cache = workload.uid, self._cluster.cache
        if not workload.is_pool_work or not (self._cluster.policy or workload.pod.labels.get(GANG)):
            return ()
        placements = self._promises[uid].placements if uid in self._promises else ()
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
        known = self.snapshots.offers.get(uid)
        if self.has_something_to_decide and known is not names and known != names:
            self.snapshots.offers[uid] = names
            self._cluster.cache.changed_pods.add(uid)
            if uid in self.decisions.would_evict:
                self._cluster.changed.set()

    def gang_mates(self, uid: str) -> Collection[str]:
        """The members of its gang that wait or are bound, or else the pod alone."""
        pod = self.pods.get(uid)
        return self.snapshots.gangs.get(pod.gang.name, [uid]) if pod and pod.gang else [uid]

    def nodes_of_mates(self, uid: str) -> Counter[str]:
        bound, promises = self._cluster.cache.placements, self._promises
        others = (each for each in self.gang_mates(uid) if each != uid)
        places = (
            bound.get(each) or (promises[each].placements if each in promises else ()) for each in others
        )
        return Counter(each[0].node for each in places if each)

    def promise_text(self, uid: str) -> str | None:
        return self._texts.get(uid)

    def is_stored(self, uid: str) -> bool:
        workload = self._cluster.cache.pods.get(uid)
        return workload is not None and workload.pod.annotations.get(PROMISE) == self.promise_text(uid)

    # A pass

    async def make_pass(self, now_ns: int) -> None:
        cluster, now_s, fresh_starts = self._cluster, time.monotonic(), self._fresh_starts
        measured = {name: each.measured_gpus for name, each in self.decisions.statuses.items()}
        if not self.has_decided:
            self._recall_promises()
            measured = {
                each["metadata"]["name"]: each.get("status", {}).get("measured", 0)
                for each in cluster.pools.items.values()
            }
        if not self.has_something_to_decide:
            self.start_afresh()
            self._measured_at_ns = now_ns
            return

        self._refusals = {uid: each for uid, each in self._refusals.items() if uid in cluster.cache.pods}
        self.snapshots.begin(
            now_ns,
            {uid: names for uid, (at_s, names) in self._refusals.items() if now_s - at_s > BELIEVE_REFUSAL_S},
        )
        while not self.snapshots.catch_up(now_ns, CHANGES_AT_A_TIME):
            await asyncio.sleep(0)
            if fresh_starts != self._fresh_starts:
                return
        snapshot = replace(
            self.snapshots.take(now_ns),
            measured_gpus=measured,
            measured_at_ns=self._measured_at_ns or now_ns - SECOND,
            owed_since_ns=self.decisions.owed_since_ns,
        )
        self._booked = {}
        if self._was_overtaken:
            self._may_book.clear()
        try:
            decisions, borrowed_gpus = await asyncio.to_thread(
                _decide, self._decider, snapshot, cluster.cache.pods, self._may_go_on
            )
        finally:
            self._may_book.set()
            self._may_go_on.set()
        if fresh_starts == self._fresh_starts:
            self._was_overtaken = not self._yield_to_binds(decisions)
            if self._was_overtaken:
                cluster.changed.set()
            else:
                self._adopt(decisions)
                self._measured_at_ns, self._borrowed_gpus = now_ns, borrowed_gpus

    def _yield_to_binds(self, decisions: Decisions) -> bool:
        """Withdraws the new promises on nodes where the extender has taken room since the snapshot.

        False if that is not enough: a gang or a preemption is touched, or a pod was bound whose promise the
        pass has changed.
        """
        taken, pods = set(self._booked.values()), self.snapshots.pods
        if any(uid in decisions.waits or uid in decisions.promises for uid in self._booked):
            return False
        for uid, promise in decisions.promises.items():
            old = pods[uid].promise
            is_new = promise and promise.placements and not (old and old.placements == promise.placements)
            if promise and is_new and promise.placements[0].node in taken:
                if pods[uid].gang or not promise.ready:
                    return False
                decisions.promises[uid] = None
                decisions.ready.remove(uid)
                decisions.waits[uid] = Wait(WaitReason.BEHIND, pods[uid].pool)
                self._cluster.changed.set()
        return True

    def _adopt(self, decisions: Decisions) -> None:
        snapshots, known = self.snapshots, self._cluster.cache.pods
        self.decisions, self.updated, snapshots.updated = decisions, snapshots.updated, set()
        for uid in self.updated:
            if pod := snapshots.pods.get(uid):
                self.pods[uid] = pod
            else:
                self.pods.pop(uid, None)
        stored = self.updated & self._promises.keys()
        void = {uid: None for uid in stored if uid not in self.pods or not self.pods[uid].promise}
        for uid, promise in (void | decisions.promises).items():
            self._set_promise(uid, promise)
        self._cluster.cache.hold(_KEPT, tuple(decisions.kept))
        self.unstored = {
            uid
            for uid in self.unstored | self.updated
            if uid in known and known[uid].pod.annotations.get(PROMISE) != self._texts.get(uid)
            if uid in self.pods or uid in snapshots.invalid
        }

    def _recall_promises(self) -> None:
        cache = self._cluster.cache
        for uid, workload in cache.pods.items():
            if PROMISE in workload.pod.annotations and not workload.pod.ended:
                with contextlib.suppress(InputError):
                    self._set_promise(uid, stored_promise(workload.pod, cache.demand(uid).parts))

    def _set_promise(self, uid: str, promise: Promise | None) -> None:
        cache = self._cluster.cache
        self.accepted.discard(uid)
        self.unstored.add(uid)
        cache.changed_pods.add(uid)
        if promise:
            self._promises[uid], self._texts[uid] = promise, promise_text(promise)
        elif self._promises.pop(uid, None):
            del self._texts[uid]
        waits = uid in cache.pods and not cache.pods[uid].node
        cache.hold(uid, promise.placements if promise and waits else ())


def _decide(
    decider: Decider, snapshot: Snapshot, known: Mapping[str, PodInfo], may_go_on: threading.Event
) -> tuple[Decisions, list[tuple[Payer, float]]]:
    """Also adds up what each payer borrows. `known` changes meanwhile."""
    decisions, borrowed_gpus = decider.decide(snapshot), defaultdict[tuple[str, str, str, str], float](float)
    while decisions.borrowed_gpus:  # freeing them all at once would hold up the event loop
        pod, gpus = decisions.borrowed_gpus.pop()
        if not may_go_on.is_set():
            may_go_on.wait()
        if workload := known.get(pod.key):
            borrowed_gpus[workload.pod.namespace, pod.pool, pod.model, workload.pod.family] += gpus
    return decisions, largest_loans(borrowed_gpus)
