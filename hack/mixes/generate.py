"""Random mixes of tenants. A seed always gives the same one."""

import math
import random
from typing import Any

from fairslice.core.arbitration.timers import LONGEST_GANG_TURN_NS, TURN_NS
from fairslice.core.units import SECOND, US
from fairslice.sim.gpu.scenario import Scenario, TenantPlan

MOST_TENANTS, MOST_GPUS = 16, 4
# A tenant may lag by one turn of each neighbour. A mix lasts this many such rounds, so that is a small part.
ROUNDS = 50

Plan = dict[str, Any]


def mix(seed: int) -> Scenario:
    rng = random.Random(seed)
    tenants = round(_between(rng, 2, MOST_TENANTS))
    gpus = rng.randint(1, min(MOST_GPUS, tenants // 2))
    pools = [{"name": f"pool-{n}", "weight": rng.choice((1, 2, 5))} for n in range(rng.choice((0, 0, 2, 3)))]
    # The first two tenants of each GPU are dealt to it, so that nobody is alone.
    homes = [n % gpus if n < 2 * gpus else rng.randrange(gpus) for n in range(tenants)]
    plans = [{"name": f"t{n}"} | _program(rng, home, gpus) for n, home in enumerate(homes)]
    for plan, share in zip(plans, _shares(rng, plans, gpus), strict=True):
        plan |= _terms(rng, plan, share) | ({"pool": rng.choice(pools)["name"]} if pools else {})
    return long_enough(
        Scenario.model_validate({"version": 1, "seed": seed, "tenants": plans, "pools": pools})
    )


def long_enough(scenario: Scenario) -> Scenario:
    gpus = {gpu for plan in scenario.tenants for gpu in plan.gpus}
    round_ns = max(sum(_turn_ns(plan) for plan in scenario.tenants if gpu in plan.gpus) for gpu in gpus)
    return scenario.model_copy(update={"seconds": max(2, math.ceil(ROUNDS * round_ns / SECOND))})


def _turn_ns(plan: TenantPlan) -> float:
    """Each stream of each process can have a kernel queued when the turn should end."""
    if len(plan.gpus) > 1:
        return LONGEST_GANG_TURN_NS / 2 + plan.kernel_us * US
    return TURN_NS + plan.kernel_us * US * plan.streams * plan.processes


def _between(rng: random.Random, least: float, most: float) -> float:
    """Each factor of ten is as likely as any other. Two digits keep a scenario file readable."""
    return float(f"{math.exp(rng.uniform(math.log(least), math.log(most))):.2g}")


def _program(rng: random.Random, home: int, gpus: int) -> Plan:
    """To the gate a graph is one long kernel, so the long kernels stand for graphs too."""
    if gpus > 1 and rng.random() < 0.15:
        others = rng.sample([gpu for gpu in range(gpus) if gpu != home], rng.randint(1, gpus - 1))
        return {"gpus": sorted([home, *others]), "kernelUs": _between(rng, 200, 10_000)}
    kernel_us = _between(rng, 20, 50_000)
    short_us, work_ms = _between(rng, 10, 500), _between(rng, 2, 100)
    per_second = round(_between(rng, 20, 500) / work_ms, 1)  # so it asks for 2 to 50% of the time
    step_us = work_ms * 1000 if rng.random() < 0.25 and work_ms <= 50 else short_us  # a graph for each step
    rhythms: list[Plan] = [
        {"kernelUs": kernel_us, "kernelSpread": rng.choice((0, 0, 0.5))},
        {"kernelUs": kernel_us, "depth": rng.choice((1, 2, 10))},
        {"kernelUs": short_us, "gapUs": _between(rng, 30, 1000), "depth": rng.choice((1, 100, 4000))},
        {"kernelUs": step_us, "bursts": {"workMs": work_ms, "pauseMs": _between(rng, 0.3, 50)}},
        {"kernelUs": step_us, "requests": {"workMs": work_ms, "perSecond": per_second}},
    ]
    plan: Plan = rng.choice(rhythms) | {"gpus": [home]}
    if plan["kernelUs"] <= 10_000 and rng.random() < 0.3:
        plan[rng.choice(("streams", "processes"))] = rng.choice((2, 4, 8))
    return plan


def _shares(rng: random.Random, plans: list[Plan], gpus: int) -> list[float]:
    """Half of all GPUs are promised in full."""
    weights = [_between(rng, 1, 10) for _ in plans]
    scales = [
        rng.choice((1, rng.uniform(0.5, 1)))
        / sum(weight for weight, plan in zip(weights, plans, strict=True) if gpu in plan["gpus"])
        for gpu in range(gpus)
    ]
    return [
        math.floor(1000 * weight * min(scales[gpu] for gpu in plan["gpus"])) / 1000
        for weight, plan in zip(weights, plans, strict=True)
    ]


def _terms(rng: random.Random, plan: Plan, share: float) -> Plan:
    limit = max(0.01, share, round(share * rng.choice((1, 1.5, 3)), 3)) if rng.random() < 0.2 else 1
    latency_sensitive = rng.random() < (0.7 if "requests" in plan else 0.05)
    return {"timeShare": share, "timeLimit": min(1, limit), "latencySensitive": latency_sensitive}
