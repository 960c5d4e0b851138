"""What a share promises a modelled tenant, and how far that was kept."""

import heapq
import itertools
import math

from fairslice.core.units import MS, SECOND
from fairslice.sim.gpu import programs
from fairslice.sim.gpu.model import Model
from fairslice.sim.gpu.scenario import Scenario, TenantPlan


def over_promise(
    scenario: Scenario, plan: TenantPlan, received: float, most: float = math.inf
) -> float | None:
    """1 if the work that it got done is just what its share promised. None if that was nothing.

    A program's steps vary at random, so the same steps are timed alone. A server's pace is set by its
    requests, so it is set against a GPU of its own that is `time_share` times as fast.
    Timing stops at `most`.
    """
    if not plan.time_share:
        return None
    run_ns = scenario.seconds * SECOND
    if plan.requests and plan.requests.per_second:
        served_ns = _served_ns(scenario, plan, plan.requests.work_ms * MS, plan.requests.per_second)
        return received * run_ns / served_ns if served_ns else None
    seconds = scenario.seconds * min(1, most * plan.time_share)
    alone = Model(scenario.model_copy(update={"tenants": (plan,), "seconds": seconds}), bare=True)
    return alone.time_for_ns(plan.name, received * run_ns) / run_ns / plan.time_share


def _served_ns(scenario: Scenario, plan: TenantPlan, request_ns: float, per_second: float) -> float:
    end_ns, asked_ns, free_ns = scenario.seconds * SECOND, 0.0, 0.0
    rngs = [programs.random_for(scenario.seed, plan, plan.gpus[0], copy) for copy in range(plan.processes)]
    arrivals_ns = heapq.merge(*(programs.poisson_ns(per_second, rng) for rng in rngs))
    for arrival_ns in itertools.takewhile(lambda at_ns: at_ns < end_ns, arrivals_ns):
        asked_ns, free_ns = asked_ns + request_ns, max(free_ns, arrival_ns) + request_ns / plan.time_share
    return asked_ns - max(0, free_ns - end_ns) * plan.time_share
