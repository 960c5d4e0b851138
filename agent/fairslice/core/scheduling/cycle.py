"""The extender's three questions about a pod: where may it go, where is best, and which GPUs there."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from fairslice.core.placement.fit import FitFailure, Lack, find_candidates
from fairslice.core.placement.model import WHOLE_PPM, Floats, Ints, Placement, Request
from fairslice.core.placement.placer import Ranking
from fairslice.core.placement.policy import Spread
from fairslice.core.pools.capacity import names_of
from fairslice.core.reports.profiles import Profile
from fairslice.core.scheduling.cache import Placements, SchedulerCache
from fairslice.core.scheduling.demand import NO_SIZE
from fairslice.core.scheduling.gang_costs import Mates, copies, costs_apart
from fairslice.core.units import SLICE_BYTES, format_bytes

# A pod of several parts is tried on one node after another, the most promising first, until this many fit.
ENOUGH_NODES = 8
# For each fellow replica on a node's physical host. It outweighs any cost that `spread` gives.
CROWDING_COST = 100.0


@dataclass(frozen=True)
class SchedulingCycle:
    """Raises InputError if the pod's request cannot be read."""

    cache: SchedulerCache
    uid: str
    now_ns: int
    # The place that its pool holds for it. That is free for it, whatever the cache says.
    promised: Placements = ()
    pool_models: tuple[str, ...] = ()  # the names of models for which pools have figures
    mates: Mates | None = None

    @property
    def home(self) -> str | None:
        """The node of the promised place, unless one of its GPUs has gone out of service since."""
        node = self.cache.nodes.get(self.promised[0].node) if self.promised else None
        gpus = {gpu for each in self.promised for gpu in each.gpus}
        return node.name if node and gpus <= {gpu.uuid for gpu in node.gpus} else None

    def nodes(self, names: Sequence[str]) -> list[str]:
        placer, (first, *others) = self.cache.placer, self._parts()
        if barred := self._barred(names):
            names = [name for name in names if name not in barred]
        with self.cache.without(self.uid):
            columns = placer.cluster.columns(names)
            for part in others:
                columns = placer.fitting(part, columns)
            if others:
                ranking = self._rank(placer.may_hold_all([first, *others], columns))
                hopeful, found = ranking.names(), list[str]()
                for index in np.argsort(ranking.costs, kind="stable").tolist():
                    if len(found) < ENOUGH_NODES and self._fit(hopeful[index]):
                        found.append(hopeful[index])
            else:
                found = placer.cluster.names(placer.fitting(first, columns))
        home = self.home
        return [*found, home] if home and home in names and home not in found else found

    def scores(self, names: Sequence[str]) -> dict[str, int]:
        placer = self.cache.placer
        with self.cache.without(self.uid):
            ranking = self._rank(placer.cluster.columns(names))
            if best := ranking.best():
                self.cache.replicas.expect(self.cache.pods[self.uid], best)
            return dict(zip(ranking.names(), ranking.scores().tolist(), strict=True))

    def best_place(self, names: Sequence[str]) -> Placements:
        """Among these nodes, on which it fits."""
        scores = self.scores(names)
        return self.place(max(scores, key=scores.__getitem__)) if scores else ()

    def place(self, name: str) -> Placements:
        """Empty if it does not fit."""
        if self._barred([name]):
            return ()
        with self.cache.without(self.uid):
            return self._fit(name) or (self.promised if self.home == name else ())

    def reasons(self, names: Sequence[str]) -> dict[str, str]:
        """Why it does not fit, by node.

        The scheduler's Event counts the nodes that have the same text. So each lack has one text, which names
        the largest piece that is free on any node with that lack.
        """
        refusals: dict[str, tuple[Request, FitFailure]] = {}
        with self.cache.without(self.uid):
            for part in reversed(self._parts()):
                refusals |= {n: (part, each) for n, each in self.cache.placer.refusals(part, names).items()}
        closest: dict[tuple[Request, Lack], FitFailure] = {}
        for part, refusal in set(refusals.values()):
            rival = closest.get((part, refusal.lack), refusal)
            closest[part, refusal.lack] = max(rival, refusal, key=_closeness)
        texts = {key: _describe(key[0], refusal) for key, refusal in closest.items()}
        together = "node(s) had GPU room for each container, but not for all together"
        found = {n: texts[refusals[n][0], refusals[n][1].lack] if n in refusals else together for n in names}
        return found | self._barred(names)

    def _barred(self, names: Sequence[str]) -> dict[str, str]:
        """The nodes whose API cannot serve it, and why."""
        cache, workload = self.cache, self.cache.pods[self.uid]
        if workload.pod.is_claimed:
            others = (name for name in names if name not in cache.dra_nodes)
            return dict.fromkeys(others, "node(s) did not offer their GPUs through DRA")
        if not (cache.changing_api and workload.uses_gpu):
            return {}
        cause = "node(s) were changing their GPUs to DRA, and took only claims meanwhile"
        return dict.fromkeys(cache.changing_api.intersection(names), cause)

    def _rank(self, columns: Ints) -> Ranking:
        cache = self.cache
        profile = next(iter(self._profiles()), None)
        ranking = cache.placer.rank(self._parts()[0], self.now_ns, columns, profile, self._fellows())
        if self.mates and len(ranking):
            ranking = replace(ranking, costs=ranking.costs + self._gang_costs(ranking, self.mates))
        if isinstance(cache.placer.policy, Spread) and (
            crowding := cache.replicas.crowding(cache.pods[self.uid], ranking.names())
        ):
            return replace(ranking, costs=ranking.costs + CROWDING_COST * np.array(crowding))
        return ranking

    def _gang_costs(self, ranking: Ranking, mates: Mates) -> Floats:
        """`spread` is asked for to keep pods on different nodes, so it does not draw them to one."""
        cache, names = self.cache, ranking.names()
        fitting = copies(find_candidates(ranking.cluster, ranking.request, ranking.columns))
        costs = np.zeros(len(names))
        if not isinstance(cache.placer.policy, Spread):
            costs += costs_apart(names, fitting, mates, lambda name: None)
        zones = {name: host.labels.get(mates.zone_label) for name, host in cache.hosts.items()}
        for areas in cache.nvlink_domains, zones:
            if any(areas.values()):
                costs += costs_apart(names, fitting, mates, areas.get)
        return costs

    def _fit(self, name: str) -> Placements:
        """Parts are placed one by one, so a profile can lead one to the room that a later one needs."""
        fit = functools.partial(
            self.cache.placer.fit_together, self._parts(), name, self.now_ns, fellows=self._fellows()
        )
        profiles = self._profiles()
        return fit(profiles) or (fit() if any(profiles) else ())

    def _fellows(self) -> list[Placement]:
        """A latency-sensitive pod goes first on its GPU, which is worth little if its replicas do too."""
        cache = self.cache
        is_urgent = any(part.latency_sensitive for part in cache.demand(self.uid).parts)
        return cache.replicas.fellows(cache.pods[self.uid], cache.placements) if is_urgent else []

    def _profiles(self) -> list[Profile | None]:
        return [self.cache.recall(self.uid, names) for names in self.cache.demand(self.uid).containers]

    def _parts(self) -> Sequence[Request]:
        parts = self.cache.demand(self.uid).parts
        if not self.promised:
            return parts
        node = self.cache.nodes.get(self.promised[0].node)
        cards = {gpu.uuid: gpu.type for gpu in (node.gpus if node else ())}

        def at_no_more_cost(part: Request, gpus: Sequence[str]) -> Request:
            """The same slices are a larger part of a smaller card, and would cost the pool more."""
            if not cards.keys() >= set(gpus):  # the next pass will promise another place
                return part._replace(card_slices=NO_SIZE)
            usable = [card for card in self.cache.cards if part.accepts(card)]
            for promised in (cards[gpu] for gpu in gpus):
                usable = [
                    card
                    for card in usable
                    if card.slices_per_gpu >= promised.slices_per_gpu
                    and card.part_ppm <= promised.part_ppm
                    and names_of(card.model, self.pool_models) == names_of(promised.model, self.pool_models)
                ]
            if part.fraction_ppm:  # it is rounded to slices, so it may cost a little more on another size
                usable = [card for card in usable if card.slices in {cards[gpu].slices for gpu in gpus}]
            models, sizes = (frozenset(c.model for c in usable), frozenset(c.slices for c in usable))
            return part._replace(models=models, card_slices=sizes or NO_SIZE)

        return [at_no_more_cost(part, each.gpus) for part, each in zip(parts, self.promised, strict=True)]


def _closeness(refusal: FitFailure) -> tuple[int, int]:
    return (refusal.time_ppm, refusal.slices) if refusal.lack is Lack.GPU_TIME else refusal[1:]


def _describe(part: Request, refusal: FitFailure) -> str:
    wanted, free = (format_bytes(slices * SLICE_BYTES) for slices in (part.slices, refusal.slices))
    if part.fraction_ppm:
        wanted = f"{part.fraction_ppm / WHOLE_PPM:g} of the memory"
    where = "on one GPU" if part.gpus == 1 else f"on each of {part.gpus} GPUs"
    detail = {
        Lack.CARDS: f" for {wanted} {where}",
        Lack.GPU_MEMORY: f" (the pod needs {wanted} {where}; the largest free piece is {free})",
        Lack.GPU_TIME: f" (the largest free piece is {refusal.time_ppm / WHOLE_PPM:.3g} of a GPU's time)",
    }
    return f"node(s) had {refusal.lack.value}{detail.get(refusal.lack, '')}"
