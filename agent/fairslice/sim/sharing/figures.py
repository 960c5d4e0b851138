"""What a policy achieved on a mix, from what each tenant got with it and alone."""

import statistics
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Literal, get_args

from fairslice.core.shares import divide
from fairslice.core.units import MS
from fairslice.sim.gpu.model import Outcome
from fairslice.sim.gpu.scenario import Scenario

# `exclusive` gives each tenant a card; `time-slicing` is the bare driver; the rest are the agent's `sharing`.
Policy = Literal["exclusive", "time-slicing", "turns", "mps", "hybrid"]
POLICIES: tuple[Policy, ...] = get_args(Policy)


@dataclass(frozen=True)
class Run:
    outcomes: dict[str, Outcome]
    utilisation: float  # the part of the time in which a kernel ran, averaged over the cards
    cards: int = 1


@dataclass(frozen=True)
class Figures:
    """None where the mix has no such tenant, or one of them finished nothing."""

    training_time: float | None  # over its time alone, averaged over the tenants that serve no requests
    p95_ms: float | None  # of the slowest server
    utilisation: float
    throughput: float  # seconds of work, as it takes alone, for each second of a card
    fairness: float | None  # Jain's index of received over entitled
    guarantee: float | None  # the least that any tenant received, over what it was promised


def judge(mix: Scenario, run: Run, alone: Run) -> Figures:
    plans = [plan for plan in mix.tenants if alone.outcomes[plan.name].received > 0]
    got = {plan.name: run.outcomes[plan.name].received for plan in plans}
    demand = {plan.name: alone.outcomes[plan.name].received for plan in plans}

    # The work that was done is divided, so fairness is apart from throughput.
    shares = {p.name: replace(mix.share(p), limit=min(p.time_limit, demand[p.name])) for p in plans}
    entitled = divide(shares, capacity=sum(got.values()))
    promised = {plan.name: plan.promise(demand[plan.name]) for plan in plans}
    trainers = [plan.name for plan in plans if not plan.requests]
    latencies_ns = [run.outcomes[plan.name].latency_ns(95) for plan in plans if plan.requests]
    timed = trainers and all(got[name] for name in trainers)
    return Figures(
        training_time=statistics.fmean(demand[name] / got[name] for name in trainers) if timed else None,
        p95_ms=max(latencies_ns) / MS if latencies_ns and all(latencies_ns) else None,
        utilisation=run.utilisation,
        throughput=sum(got.values()) / run.cards,
        fairness=_jain([got[name] / entitled[name] for name in got if entitled[name] > 0]),
        guarantee=min((got[name] / promised[name] for name in got if promised[name]), default=None),
    )


def _jain(ratios: Collection[float]) -> float | None:
    return sum(ratios) ** 2 / (len(ratios) * sum(ratio**2 for ratio in ratios)) if any(ratios) else None
