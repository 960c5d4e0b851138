"""How a mix fared in the model: each tenant's speed against its promise, and its bill against its work."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import yaml

from fairslice.sim.gpu.model import Model, Outcome
from fairslice.sim.gpu.promise import over_promise
from fairslice.sim.gpu.scenario import Scenario, TenantPlan

LEAST_SPEED, LEAST_REAL_SPEED = 0.95, 0.92
BILL_TOLERANCE = 0.1
BARE_SECONDS = 2
AMPLE = 1.25  # a speed over the promise is not measured beyond this


@dataclass(frozen=True)
class Verdict:
    """Tenants with no work are left out."""

    speeds: dict[str, float]  # over the promise
    bills: dict[str, float]  # over the work
    throughput: float = 1  # over the bare driver's

    def faults(self, least_speed: float = LEAST_SPEED) -> set[tuple[str, str]]:
        """Each is a tenant's name, and `promise` or `bill`."""
        slow = {(name, "promise") for name, speed in self.speeds.items() if speed < least_speed}
        return slow | {(name, "bill") for name, bill in self.bills.items() if abs(bill - 1) > BILL_TOLERANCE}


def listed_cases() -> dict[str, Scenario]:
    paths = sorted(Path(__file__).with_name("cases").glob("*.yaml"))
    return {path.stem: Scenario.model_validate(yaml.safe_load(path.read_bytes())) for path in paths}


def over_work(billed: float, useful: float, occupied: float) -> float:
    """A collective that waits for its peers occupies its GPU. That time may be billed, and need not be."""
    return billed / min(max(billed, useful), occupied)


def briefly(scenario: Scenario) -> Scenario:
    """The bare driver has no rounds to even out."""
    return scenario.model_copy(update={"seconds": min(scenario.seconds, BARE_SECONDS)})


def judge(scenario: Scenario) -> Verdict:
    outcomes = Model(scenario).run()
    got, bare = (
        sum(each[plan.name].received * len(plan.gpus) for plan in scenario.tenants)
        for each in (outcomes, Model(briefly(scenario), bare=True).run())
    )
    return Verdict(*_ratios(scenario, scenario.tenants, outcomes), got / bare if bare else 1)


def misses(scenario: Scenario, tenant: str, kind: str) -> bool:
    """Whether `judge` would find this fault, from only the runs that decide it."""
    plans = [plan for plan in scenario.tenants if plan.name == tenant]
    return (
        bool(plans) and (tenant, kind) in Verdict(*_ratios(scenario, plans, Model(scenario).run())).faults()
    )


def _ratios(
    scenario: Scenario, plans: Sequence[TenantPlan], outcomes: Mapping[str, Outcome]
) -> tuple[dict[str, float], dict[str, float]]:
    speeds, bills = {}, {}
    for plan in plans:
        outcome = outcomes[plan.name]
        if (speed := over_promise(scenario, plan, outcome.received, AMPLE)) is not None:
            speeds[plan.name] = speed
        if outcome.received:
            bills[plan.name] = over_work(outcome.billed, outcome.received, outcome.occupied)
    return speeds, bills
