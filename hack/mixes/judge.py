"""How a mix fared in the model: each tenant's speed against its promise, and its bill against its work."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from fairslice.sim.gpu.model import Model, Outcome
from fairslice.sim.gpu.scenario import Scenario, TenantPlan

LEAST_SPEED = 0.95
BILL_TOLERANCE = 0.1


@dataclass(frozen=True)
class Verdict:
    """Tenants with no work are left out."""

    speeds: dict[str, float]  # over the promise
    bills: dict[str, float]  # over the work
    throughput: float = 1  # over the bare driver's

    def faults(self) -> set[tuple[str, str]]:
        """Each is a tenant's name, and `promise` or `bill`."""
        slow = {(name, "promise") for name, speed in self.speeds.items() if speed < LEAST_SPEED}
        return slow | {(name, "bill") for name, bill in self.bills.items() if abs(bill - 1) > BILL_TOLERANCE}


def judge(scenario: Scenario) -> Verdict:
    outcomes = Model(scenario).run()
    got, bare = (
        sum(each[plan.name].received * len(plan.gpus) for plan in scenario.tenants)
        for each in (outcomes, Model(scenario, bare=True).run())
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
        alone = Model(scenario.model_copy(update={"tenants": (plan,)}), bare=True).run()[plan.name]
        outcome = outcomes[plan.name]
        if promise := plan.promise(alone.received):
            speeds[plan.name] = outcome.received / promise
        if outcome.received:
            bills[plan.name] = outcome.billed / outcome.received
    return speeds, bills
