"""Guarantees and maximums for single models.

A pool's guarantee for a model is a part of its whole guarantee that serves no other model. The rest is its
*general* guarantee. That serves any model, as far as there are cards which are guaranteed to nobody.
"""

import math
from collections.abc import Iterator, Sequence

from fairslice.core.pools.accounts import Limit, ModelAccount, PoolAccount, PoolAccounts
from fairslice.core.pools.capacity import Charge, FreeCapacity, names_of
from fairslice.core.pools.model import WaitReason
from fairslice.core.pools.resource_requests import ResourceRequest, ResourceRequests

_NO_LIMIT = Limit(math.inf, WaitReason.ROOM, "")


class ModelRules:
    """It is falsy if no pool names a model."""

    def __init__(
        self, capacity: FreeCapacity, accounts: PoolAccounts, pod_requests: ResourceRequests
    ) -> None:
        self._root, self._names, self._pod_requests = accounts.root, accounts.models, pod_requests
        self._models_of_cards = [names_of(card.model, self._names) for card in capacity.cards]
        self._supply_ppm = [0] * len(self._names)
        for models, amount_ppm in zip(self._models_of_cards, capacity.supply_ppm, strict=True):
            for model in models:
                self._supply_ppm[model] += amount_ppm

    def __bool__(self) -> bool:
        return bool(self._names)

    def limits(self, account: PoolAccount, non_preemptible: bool, evicting: bool = False) -> list[Limit]:
        """For each type of card, the tightest."""
        found = {
            models: min(
                self._limits(account, models, non_preemptible, evicting), key=_left, default=_NO_LIMIT
            )
            for models in set(self._models_of_cards)
        }
        return [found[models] for models in self._models_of_cards]

    def within(self, pod_request: ResourceRequest, limits: Sequence[Limit]) -> ResourceRequest:
        """The same request, kept to the cards on which the pool can afford it."""
        costs = enumerate(pod_request.cards.costs_ppm)
        barred = frozenset(card for card, cost_ppm in costs if cost_ppm > max(limits[card].left_ppm, 0))
        return self._pod_requests.without(pod_request, barred)

    def obstacle(self, pod_requests: Sequence[ResourceRequest], limits: Sequence[Limit]) -> Limit | None:
        """A limit that is in the way, if the pool can afford these pods on none of the cards that they
        take."""
        for each in dict.fromkeys(pod_requests):
            usable = [(cost, limit) for cost, limit in zip(each.cards.costs_ppm, limits, strict=True) if cost]
            fitting = sum(
                max(limit.left_ppm, 0) / cost // 1 if limit.left_ppm < math.inf else math.inf
                for cost, limit in usable
            )
            if usable and fitting < pod_requests.count(each):
                return max((limit for _, limit in usable), key=_left)
        return None

    def is_open(
        self, pool: PoolAccount, taker: PoolAccount, gone: Sequence[Charge], charge: Charge | None
    ) -> bool:
        """Whether a pool that has lost `gone` can lose a job with this charge too, or with None any job."""
        beyond_ppm = [
            model.later.total_ppm - sum(each.by_model[index] for each in gone) - model.guarantee_ppm
            for index, model in enumerate(pool.models)
        ]
        held = [index for index in range(len(beyond_ppm)) if not charge or charge.by_model[index]]
        if (
            charge
            and sum(charge.by_model[index] for index in held if beyond_ppm[index] <= 0) >= charge.total_ppm
        ):
            return False
        unused_ppm = -sum(min(amount_ppm, 0) for amount_ppm in beyond_ppm)
        if pool.later.total_ppm - sum(each.total_ppm for each in gone) > pool.secured_ppm - unused_ppm:
            return True
        # Its general guarantee does not cover cards that are guaranteed to the taker.
        takers = [each for each in taker.path if each not in pool.path]
        return any(
            beyond_ppm[index] > 0
            and any(each.models[index].later.total_ppm < each.models[index].guarantee_ppm for each in takers)
            and _claimed_ppm(self._root, index, False) - sum(each.by_model[index] for each in gone)
            > self._supply_ppm[index]
            for index in held
        )

    def _limits(
        self, account: PoolAccount, models: Sequence[int], non_preemptible: bool, evicting: bool
    ) -> Iterator[Limit]:
        for pool in account.path:
            for index in models:
                # Non-preemptible work can evict its own pool's other work to stay under a maximum.
                held_ppm = _held_ppm(pool.models[index], non_preemptible and evicting, evicting)
                yield Limit(
                    pool.models[index].maximum_ppm - held_ppm,
                    WaitReason.MAXIMUM,
                    pool.name,
                    self._names[index],
                )
            if non_preemptible or (evicting and pool is account):
                unused_ppm = [
                    max(each.guarantee_ppm - _held_ppm(each, non_preemptible, evicting), 0)
                    for each in pool.models
                ]
                whole_ppm = pool.guarantee_ppm if non_preemptible else pool.secured_ppm
                general_ppm = max(whole_ppm - _held_ppm(pool, non_preemptible, evicting) - sum(unused_ppm), 0)
                name = self._names[models[0]] if models else "other models"
                yield Limit(
                    general_ppm + sum(unused_ppm[index] for index in models),
                    WaitReason.GUARANTEE,
                    pool.name,
                    name,
                )
        for index in models if non_preemptible else ():
            unclaimed_ppm = max(self._supply_ppm[index] - _claimed_ppm(self._root, index, True), 0)
            own_ppm = sum(
                max(pool.models[index].guarantee_ppm - _wanted_ppm(pool, index, True), 0)
                for pool in account.path
            )
            if self._is_guaranteed_elsewhere(account, index):
                yield Limit(unclaimed_ppm + own_ppm, WaitReason.GUARANTEE, account.name, self._names[index])

    def _is_guaranteed_elsewhere(self, account: PoolAccount, index: int) -> bool:
        """If it is not, a pod that finds the model full only lacks room."""
        others = (
            each for pool in (*account.path, self._root) for each in pool.children if each not in account.path
        )
        return any(each.models[index].guarantee_ppm for each in others)


def _left(limit: Limit) -> float:
    return limit.left_ppm


def _held_ppm(account: PoolAccount | ModelAccount, only_non_preemptible: bool, only_later: bool) -> int:
    tallies = (account.later,) if only_later else (account.now, account.later)
    return max(each.non_preemptible_ppm if only_non_preemptible else each.total_ppm for each in tallies)


def _claimed_ppm(pool: PoolAccount, index: int, only_non_preemptible: bool) -> int:
    """How much of a model is held by, or guaranteed to, a pool and those below it."""
    return max(pool.models[index].guarantee_ppm, _wanted_ppm(pool, index, only_non_preemptible))


def _wanted_ppm(pool: PoolAccount, index: int, only_non_preemptible: bool) -> int:
    if pool.children:
        return sum(_claimed_ppm(child, index, only_non_preemptible) for child in pool.children)
    later = pool.models[index].later
    return later.non_preemptible_ppm if only_non_preemptible else later.total_ppm
