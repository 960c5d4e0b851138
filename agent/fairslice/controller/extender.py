"""The scheduler's extender: filter, prioritize and bind."""

import asyncio
import contextlib
import functools
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from dataclasses import replace

from aiohttp import web

from fairslice.controller.claim_allocator import ClaimAllocator
from fairslice.controller.pools import PoolController
from fairslice.core.allocation.plans import PLAN, PodPlan
from fairslice.core.errors import InputError
from fairslice.core.pools.model import DEFAULT_POOL
from fairslice.core.requests.request import parse_preemptible
from fairslice.core.scheduling.cache import SchedulerCache
from fairslice.core.scheduling.cycle import SchedulingCycle
from fairslice.core.scheduling.demand import parse_gang
from fairslice.core.scheduling.gang_costs import ZONE_LABEL, Mates
from fairslice.kube.api import Api, ApiError, Object, pod_path

# Both are within the scheduler's time-out for us, which is 40 s.
CATCH_UP_S, GANG_S = 10.0, 25.0
LOOK_AGAIN_S = 0.02
# A bind that got no answer may yet take effect, so its place stays booked this long.
DOUBT_S = 60.0
SECOND_THOUGHTS_S = 0.01  # little enough not to show in the time of a filter


class _NotNow(Exception):
    """The scheduler should try the pod again."""


@functools.lru_cache(64)
def _shared(names: frozenset[str]) -> frozenset[str]:
    """Most pods are offered the same nodes, and one copy serves them all."""
    return names


class Extender:
    """Each verb reads and books without yielding in between, which is why a burst cannot overbook a card."""

    def __init__(
        self,
        api: Api,
        cache: SchedulerCache,
        pools: PoolController,
        may_act: Callable[[], bool],
        zone_label: str = ZONE_LABEL,
    ) -> None:
        self._zone_label, self.claims = zone_label, ClaimAllocator(api, cache)
        self.binds = Counter[bool]()  # by whether they succeeded
        self._api, self._cache, self._pools, self._may_act = api, cache, pools, may_act
        self.turned_away: dict[str, frozenset[str]] = {}  # with the nodes that the scheduler had offered
        self._at_barrier: dict[str, asyncio.Event] = {}

    def routes(self) -> list[web.RouteDef]:
        def route(verb: str, answer: Callable[[Object], Awaitable[object]]) -> web.RouteDef:
            async def handle(request: web.Request) -> web.Response:
                await request.read()
                self._pools.pause_pass()
                return web.json_response(await answer(await request.json()))

            return web.post(f"/{verb}", handle)

        return [
            route("filter", self._filter),
            route("prioritize", self._prioritize),
            route("bind", self._bind),
        ]

    def second_thoughts(self) -> list[str]:
        """Some of the pods that were turned away and would not be now. Each call looks at the next few.

        The scheduler asks again when a pod or node changes. But it watches no GPUNode or Pool, and it may
        ask before the change has reached us; the pod would then wait five minutes.
        """
        found, deadline_s = [], time.monotonic() + SECOND_THOUGHTS_S
        for uid in list(self.turned_away):
            if time.monotonic() > deadline_s:
                break
            names = self.turned_away.pop(uid)
            with contextlib.suppress(_NotNow):
                with contextlib.suppress(InputError):
                    if self._choice(uid).nodes(list(names)):
                        found.append(uid)
                self.turned_away[uid] = names
        return found

    def forget(self, uid: str) -> None:
        self.turned_away.pop(uid, None)

    async def _filter(self, asked: Object) -> Object:
        uid, names = asked["Pod"]["metadata"]["uid"], asked["NodeNames"]
        self.forget(uid)
        try:
            await self._catch_up(uid)
            choice = self._choice(uid)
        except _NotNow as error:
            return {"Error": f"fairslice: {error}"}
        except InputError as error:
            self.turned_away[uid] = _shared(frozenset(names))
            self._pools.update_offer(uid, self.turned_away[uid])
            return {
                "NodeNames": [],
                "FailedNodes": dict.fromkeys(names, self._why_it_waits(uid, names, error)),
            }
        fitting = choice.nodes(names)
        if fitting and choice.home and len(self._pools.gang_mates(uid)) > 1:
            fitting = self._settle_member(choice, fitting)
        if not fitting:
            self.turned_away[uid] = _shared(frozenset(names))
        if choice.home:
            self._pools.note_offer(uid, None if fitting else self.turned_away[uid])
        return {"NodeNames": fitting, "FailedNodes": {} if fitting else choice.reasons(names)}

    def _settle_member(self, choice: SchedulingCycle, fitting: list[str]) -> list[str]:
        """A gang's members are bound together, and must not all have chosen the same free place. So each
        takes the best one now, as its promise. It stays there once the others count on it."""
        is_settled = choice.uid in self._pools.accepted and choice.home in fitting
        mates = Mates(self._pools.nodes_of_mates(choice.uid), self._zone_label)
        if not is_settled and (best := replace(choice, mates=mates).best_place(fitting)):
            self._pools.move_promise(choice.uid, best)
        home = self._choice(choice.uid).home
        return [home] if home and home in fitting else fitting

    def _why_it_waits(self, uid: str, names: list[str], error: InputError) -> str:
        """The largest free piece says more than a place in the queue, which the pod's condition has."""
        wait = self._pools.decisions.waits.get(uid)
        if wait and wait.only_for_room:
            with contextlib.suppress(InputError):
                choice = SchedulingCycle(self._cache, uid, time.time_ns())
                if not choice.nodes(names):
                    reasons = Counter(choice.reasons(names).values())
                    return max(reasons, key=lambda text: ("largest" in text, "free" in text, reasons[text]))
        return f"node(s) were not offered by fairslice ({error})"

    async def _prioritize(self, asked: Object) -> list[Object]:
        scores = {}
        with contextlib.suppress(InputError, _NotNow):
            scores = self._choice(asked["Pod"]["metadata"]["uid"]).scores(asked["NodeNames"])
        return [{"Host": name, "Score": score} for name, score in scores.items() if score]

    async def _bind(self, asked: Object) -> Object:
        uid, node = asked["PodUID"], asked["Node"]
        try:
            await self._catch_up(uid)
            self._choice(uid)
            await self._wait_for_gang(uid)
            await self._catch_up(uid)
            await self._pools.until_it_may_book()
            plan = self._book(uid, node)
            await self._allocate_claims(uid, node, plan)
            await self._write_binding(asked["PodNamespace"], asked["PodName"], uid, node, plan)
        except (_NotNow, InputError, ApiError) as error:
            self.binds[False] += 1
            await self._free_claims(uid)
            return {"Error": f"fairslice: {error}"}
        self.binds[True] += 1
        return {}

    async def _catch_up(self, uid: str) -> None:
        """The scheduler's watch may be ahead of ours, and it may have heard first that we lead."""
        await self._until_current()
        # A pod that has been deleted never comes, and the scheduler does nothing else meanwhile.
        deadline_s = time.monotonic() + 1
        while uid not in self._cache.pods and time.monotonic() < deadline_s:
            await asyncio.sleep(LOOK_AGAIN_S)
            await self._until_current()

    async def _until_current(self) -> None:
        deadline_s = time.monotonic() + CATCH_UP_S
        while not (self._may_act() and self._pools.has_decided):
            if time.monotonic() > deadline_s:
                raise _NotNow("the controller does not yet have a current view of the cluster")
            await asyncio.sleep(LOOK_AGAIN_S)

    def _choice(self, uid: str) -> SchedulingCycle:
        cache = self._cache
        if uid not in cache.pods or uid in cache.placements:
            raise _NotNow("the pod is gone, or may be bound already")
        cache.demand(uid)
        return SchedulingCycle(
            cache, uid, time.time_ns(), self._pools.promised(cache.pods[uid]), self._pools.models
        )

    async def _wait_for_gang(self, uid: str) -> None:
        """No member is bound until the scheduler has a node for each, and each one's promise is stored."""
        pools = self._pools
        if len(pools.gang_mates(uid)) == 1:
            return
        try:
            async with asyncio.timeout(GANG_S):
                while not pools.is_stored(uid):
                    await asyncio.sleep(5 * LOOK_AGAIN_S)
                opened = self._at_barrier[uid] = asyncio.Event()
                # This outlasts a bind that times out, or a large gang would never all be here at once.
                pools.accepted.add(uid)
                awaited = [each for each in pools.gang_mates(uid) if each in pools.decisions.ready]
                if all(each in pools.accepted or each in self._cache.placements for each in awaited):
                    for each in self._at_barrier.keys() & {uid, *awaited}:
                        self._at_barrier[each].set()
                await opened.wait()
        except TimeoutError:
            raise _NotNow("the scheduler has no node yet for the rest of the pod's gang") from None
        finally:
            self._at_barrier.pop(uid, None)

    def _book(self, uid: str, node: str) -> PodPlan:
        if not self._may_act():
            raise _NotNow("the controller no longer leads")
        cache, choice = self._cache, self._choice(uid)
        if not (placements := choice.place(node)):
            raise _NotNow(f"another pod has just taken the room on {node}")
        pod, demand = cache.pods[uid].pod, cache.demand(uid)
        pool = self._pools.pods[uid].pool if choice.promised else DEFAULT_POOL
        pool_status, gang = self._pools.decisions.statuses.get(pool), parse_gang(pod.labels, pod.annotations)
        plan = PodPlan(
            places=demand.places(placements, {gpu.uuid: gpu.slices for gpu in cache.nodes[node].gpus}),
            time_shares=demand.time_shares,
            pool=pool,
            pool_weight=pool_status.node_weight if pool_status else 1,
            gang=gang[0] if gang else None,
            gang_size=gang[1] if gang else None,
            preemptible=parse_preemptible(pod.labels) if choice.promised else None,
            may_borrow=(bool(choice.promised) and self._pools.pods[uid].may_borrow) or None,
        )
        self._pools.note_booked(uid, placements)
        cache.bind(uid, placements, plan)
        return plan

    async def _allocate_claims(self, uid: str, node: str, plan: PodPlan) -> None:
        cache = self._cache
        pod, uses_dra = cache.pods[uid].pod, cache.hosts[node].uses_dra
        try:
            if pod.is_claimed and not uses_dra:
                raise _NotNow(f"node {node} no longer uses DRA")
            sizes = {gpu.uuid: gpu.slices for gpu in cache.nodes[node].gpus} if uses_dra else None
            await self.claims.allocate(pod, plan, node, sizes)
        except (_NotNow, InputError, ApiError):
            self._give_up(uid, plan)
            raise

    async def _free_claims(self, uid: str) -> None:
        """Not while an earlier bind may yet take effect."""
        workload = self._cache.pods.get(uid)
        if workload and workload.pod.is_claimed and uid not in self._cache.placements and self._may_act():
            with contextlib.suppress(InputError, ApiError):
                await self.claims.free(workload.pod)

    async def _write_binding(self, namespace: str, name: str, uid: str, node: str, plan: PodPlan) -> None:
        """The API server copies a Binding's annotations to the pod, so plan and node arrive together."""
        binding = {
            "apiVersion": "v1",
            "kind": "Binding",
            "metadata": {"name": name, "uid": uid, "annotations": {PLAN: plan.text()}},
            "target": {"kind": "Node", "name": node},
        }
        try:
            await self._api.create(f"{pod_path(namespace, name)}/binding", binding)
        except ApiError as error:
            if 400 <= error.status < 500:
                self._give_up(uid, plan)
            else:
                asyncio.get_running_loop().call_later(DOUBT_S, self._give_up, uid, plan)
            raise

    def _give_up(self, uid: str, plan: PodPlan) -> None:
        if self._cache.plans.get(uid) is plan:  # and not the one read from the bound pod
            self._cache.unbind(uid)
