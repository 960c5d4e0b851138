"""What a pass says of each pool: what it holds, what of that is borrowed, and what it could yet start."""

import math
from collections import Counter
from collections.abc import Iterable

from fairslice.core.placement.model import WHOLE_PPM, GpuType
from fairslice.core.pools import fairness
from fairslice.core.pools.accounts import PoolAccount
from fairslice.core.pools.gathering import Gathering
from fairslice.core.pools.model import Headroom, ModelStatus, PoolPod, PoolStatus
from fairslice.core.pools.work import Job


class Holdings:
    """Make it before the pass books anything, so that it counts bound pods alone."""

    def __init__(self, gathering: Gathering) -> None:
        self._gathering, accounts = gathering, list(gathering.accounts.downwards())
        self._in_use_ppm = {each: each.now.total_ppm for each in accounts}
        self._by_model_ppm = {each: [model.now.total_ppm for model in each.models] for each in accounts}

    def statuses(self, waiting_in_leaf: Counter[PoolAccount]) -> dict[str, PoolStatus]:
        accounts, waiting = self._gathering.accounts, Counter[PoolAccount]()
        for leaf, count in waiting_in_leaf.items():
            waiting.update(dict.fromkeys(leaf.path, count))
        weights = fairness.node_weights(accounts)
        return {
            name: PoolStatus(
                guarantee_gpus=account.guarantee_ppm / WHOLE_PPM,
                maximum_gpus=account.maximum_ppm / WHOLE_PPM,
                fair_share_gpus=account.fair_ppm / WHOLE_PPM,
                in_use_gpus=self._in_use_ppm[account] / WHOLE_PPM,
                borrowed_gpus=self._borrowed_ppm(account) / WHOLE_PPM,
                measured_gpus=account.measured_ppm / WHOLE_PPM,
                waiting=waiting[account],
                node_weight=weights[accounts.of(name)],
                models={
                    model: ModelStatus(
                        each.guarantee_ppm / WHOLE_PPM, each.maximum_ppm / WHOLE_PPM, held / WHOLE_PPM
                    )
                    for model, each, held in zip(
                        accounts.models, account.models, self._by_model_ppm[account], strict=True
                    )
                    if each.guarantee_ppm or each.maximum_ppm < math.inf
                },
                headroom=self._headroom(accounts.of(name)),
            )
            for name, account in accounts.named.items()
        }

    def borrowed_gpus(self, jobs: Iterable[Job]) -> list[tuple[PoolPod, float]]:
        """What a pool borrows is split among its pods, by their size outside its guarantees for models."""
        factors, covered = {}, {}
        for account, by_model_ppm in self._by_model_ppm.items():
            if borrowed_ppm := self._borrowed_ppm(account):
                covered[account] = parts = [
                    min(model.guarantee_ppm / max(held_ppm, 1), 1)
                    for model, held_ppm in zip(account.models, by_model_ppm, strict=True)
                ]
                rest_ppm = self._in_use_ppm[account] - _weighted(by_model_ppm, parts)
                factors[account] = borrowed_ppm / max(rest_ppm, 1) / WHOLE_PPM
        return [
            (
                pod,
                factors[job.account]
                * (total_ppm - _weighted(by_model, covered[job.account]) if by_model else total_ppm),
            )
            for job in jobs
            if job.account in factors
            for pod, (total_ppm, _, _, by_model) in zip(job.pods, job.pod_charges, strict=True)
        ]

    def _borrowed_ppm(self, account: PoolAccount) -> int:
        held = zip(account.models, self._by_model_ppm[account], strict=True)
        unused_ppm = sum(max(model.guarantee_ppm - held_ppm, 0) for model, held_ppm in held)
        return max(self._in_use_ppm[account] - max(account.guarantee_ppm - unused_ppm, 0), 0)

    def _headroom(self, leaf: PoolAccount) -> dict[GpuType, Headroom]:
        cards, rules, kinds = self._gathering.capacity.cards, self._gathering.model_rules, []
        for non_preemptible in (False, True):
            on_any_ppm = leaf.headroom_at_once_ppm(non_preemptible)
            on_each_ppm = (
                [each.left_ppm for each in rules.limits(leaf, non_preemptible)]
                if rules
                else [math.inf] * len(cards)
            )
            kinds.append([max(min(on_any_ppm, each), 0) / WHOLE_PPM for each in on_each_ppm])
        return dict(zip(cards, map(Headroom, *kinds), strict=True))


def _weighted(amounts: Iterable[int], weights: Iterable[float]) -> float:
    return sum(amount * weight for amount, weight in zip(amounts, weights, strict=True))
