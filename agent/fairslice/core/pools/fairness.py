"""What each pool is due, and whose turn it is."""

import heapq
from collections.abc import Iterable, Iterator, Mapping, Sequence

from fairslice.core.placement.model import WHOLE_PPM
from fairslice.core.pools.accounts import PoolAccount, PoolAccounts
from fairslice.core.pools.model import Snapshot
from fairslice.core.pools.work import PendingGroup, PoolQueue
from fairslice.core.shares import Share, divide

# Past use lowers a weight at most a thousandfold, so that no pool is shut out of the surplus.
_MOST_HALVINGS = 10


def measure(accounts: PoolAccounts, snapshot: Snapshot) -> None:
    """Fold the GPUs that are busy now into an average in which the past halves with each half-life."""
    half_life_ns = snapshot.settings.usage_half_life_ns
    past = 0.5 ** (max(snapshot.now_ns - snapshot.measured_at_ns, 0) / half_life_ns) if half_life_ns else 0.0
    for name, account in accounts.named.items():
        account.measured_ppm = past * snapshot.measured_gpus.get(name, 0) * WHOLE_PPM
    for name, busy_gpus in snapshot.busy_gpus.items():
        for account in accounts.of(name).path:
            account.measured_ppm += (1 - past) * busy_gpus * WHOLE_PPM
    for name, account in accounts.named.items():
        if account.children:
            own = accounts.of(name)
            below_ppm = sum(child.measured_ppm for child in account.children if child is not own)
            own.measured_ppm = max(account.measured_ppm - below_ppm, 0)


def apportion(
    accounts: PoolAccounts, queues: Iterable[PoolQueue], capacity_ppm: int, by_past_use: bool
) -> None:
    """Set each pool's fair share: its guarantee as far as it wants it, and the rest by weight."""
    _sum_demand(accounts, queues)
    accounts.root.fair_ppm = capacity_ppm
    for parent in accounts.downwards():
        wanting = [child for child in parent.children if child.demand_ppm > 0]
        # Guarantees that exceed what there is shrink in proportion.
        wanted = {each: min(each.guarantee_ppm, each.demand_ppm) for each in wanting}
        claims = {each: Share(0, each.guarantee_ppm, wanted[each]) for each in wanting if each.guarantee_ppm}
        given = divide(claims, parent.fair_ppm)
        for child in parent.children:
            is_cut = child in given and given[child] < wanted[child] - 1
            child.secured_ppm = given[child] if is_cut else child.guarantee_ppm
            child.claim_weight = child.weight
        if by_past_use:
            _lower_weights(wanting, parent.fair_ppm - sum(given.values()))
        shares = {each: Share(each.secured_ppm, each.claim_weight, each.demand_ppm) for each in wanting}
        for child, fair_ppm in divide(shares, parent.fair_ppm).items():
            child.fair_ppm = round(fair_ppm)


def _sum_demand(accounts: PoolAccounts, queues: Iterable[PoolQueue]) -> None:
    """A pool wants what it holds and what waits in it, as far as its limits would let that start."""
    for queue in queues:
        most_ppm = max(queue.account.guarantee_left_ppm(), 0) if queue.non_preemptible else queue.least_ppm
        queue.account.demand_ppm += min(queue.least_ppm, most_ppm)
    for account in reversed(list(accounts.downwards())):
        more_ppm = sum(child.demand_ppm for child in account.children) or account.later.total_ppm
        account.demand_ppm = min(account.demand_ppm + more_ppm, account.maximum_ppm)


def _lower_weights(siblings: Sequence[PoolAccount], surplus_ppm: float) -> None:
    """A pool's weight halves for each of its own portions of the surplus that it has been keeping busy.

    Pools that used the surplus in proportion to their weights all lose alike, which changes nothing.
    Use within the guarantee is free.
    """
    total_weight = sum(each.weight for each in siblings)
    for each in siblings:
        portion_ppm = max(surplus_ppm * each.weight / total_weight, 1)
        halvings = max(each.measured_ppm - each.guarantee_ppm, 0) / portion_ppm
        each.claim_weight = each.weight * 0.5 ** min(halvings, _MOST_HALVINGS)


def level(account: PoolAccount, held_ppm: float) -> float:
    """From -1 to 0 as a pool fills its guarantee; from there on, what it borrows for each unit of weight.

    Always serving the lowest level hands out what `divide` computes, one pod at a time.
    """
    if held_ppm < account.guarantee_ppm:
        return held_ppm / account.guarantee_ppm - 1
    return (held_ppm - account.guarantee_ppm) / account.claim_weight


def held_at_level(account: PoolAccount, at: float) -> float:
    return account.guarantee_ppm + at * (account.guarantee_ppm if at < 0 else account.claim_weight)


def turns(
    account: PoolAccount, queues: Mapping[PoolAccount, Iterable[PendingGroup]]
) -> Iterator[PendingGroup]:
    """The waiting work below an account, always next from the child whose dominant share is lowest.

    Book what one group gets before asking for the next. Among equals, the work that came first goes first.
    """
    if not account.children:
        yield from queues.get(account, ())
        return
    lines = [turns(child, queues) for child in account.children]
    heads: list[tuple[float, int, int, PendingGroup]] = []

    def advance(index: int) -> None:
        if group := next(lines[index], None):
            child = account.children[index]
            dominant_ppm = max(child.memory_ppm, child.time_ppm)
            heapq.heappush(heads, (level(child, dominant_ppm), group.created_ns, index, group))

    for index in range(len(lines)):
        advance(index)
    while heads:
        _, _, index, group = heapq.heappop(heads)
        yield group
        advance(index)


def node_weights(accounts: PoolAccounts) -> dict[PoolAccount, float]:
    """A GPU knows no tree, so a parent's weight is divided among its children, by theirs.

    A parent's own pods count as a child only while it has some.
    """
    weights = {child: child.weight for child in accounts.root.children}
    for parent in accounts.downwards():
        if parent.children and parent is not accounts.root:
            *named, own = parent.children
            total = sum(child.weight for child in named)
            weights[own] = weights[parent] * own.weight / (total + own.weight)
            total += own.weight if own.demand_ppm else 0
            weights |= {child: weights[parent] * child.weight / total for child in named}
    return weights
