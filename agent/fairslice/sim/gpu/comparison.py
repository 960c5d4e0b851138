"""One scenario, three ways: each tenant alone, all on the bare driver, and all under fairslice."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from fairslice.core.shares import divide
from fairslice.core.units import MS
from fairslice.sim.gpu.model import TIMELINE_BINS, Model, Outcome
from fairslice.sim.gpu.scenario import Scenario


@dataclass(frozen=True)
class Comparison:
    scenario: Scenario
    alone: dict[str, Outcome]
    bare: dict[str, Outcome]
    fairslice: dict[str, Outcome]

    @staticmethod
    def steps(scenario: Scenario) -> int:
        return (len(scenario.tenants) + 2) * TIMELINE_BINS

    @classmethod
    def run(cls, scenario: Scenario, arrivals_ns: Sequence[int], on_step: Callable[[], None]) -> "Comparison":
        alone: dict[str, Outcome] = {}
        for plan in scenario.tenants:
            alone |= Model(scenario.model_copy(update={"tenants": (plan,)}), True, arrivals_ns).run(on_step)
        bare, fairslice = (Model(scenario, bare, arrivals_ns).run(on_step) for bare in (True, False))
        return cls(scenario, alone, bare, fairslice)

    def due(self) -> dict[str, float]:
        """What a perfect divider would give each, taking what it uses alone as its demand at each moment.

        A tenant that spans GPUs is due the least that it is due on any.
        """
        plans = self.scenario.tenants
        due = dict.fromkeys(self.alone, 0.0)
        for moment in range(TIMELINE_BINS):
            shares = {
                plan.name: replace(
                    self.scenario.share(plan),
                    limit=min(plan.time_limit, self.alone[plan.name].timeline[moment]),
                )
                for plan in plans
            }
            by_gpu = {
                gpu: divide({plan.name: shares[plan.name] for plan in plans if gpu in plan.gpus})
                for gpu in {gpu for plan in plans for gpu in plan.gpus}
            }
            for plan in plans:
                due[plan.name] += min(by_gpu[gpu][plan.name] for gpu in plan.gpus) / TIMELINE_BINS
        return due

    def report(self) -> dict[str, Any]:
        due, runs = self.due(), {"alone": self.alone, "bare": self.bare, "fairslice": self.fairslice}
        tenants = [
            {
                "name": plan.name,
                "pool": plan.pool,
                "time_share": plan.time_share,
                "promise": round(plan.promise(self.alone[plan.name].received), 4),
                "due": round(due[plan.name], 4),
            }
            | {run: _figures(outcomes[plan.name]) for run, outcomes in runs.items()}
            for plan in self.scenario.tenants
        ]
        return {
            "source": "model",
            "seconds": self.scenario.seconds,
            "seed": self.scenario.seed,
            "tenants": tenants,
        }


def _figures(outcome: Outcome) -> dict[str, float]:
    figures = {
        "received": round(outcome.received, 4),
        "longest_stall_ms": round(outcome.longest_stall_ns / MS, 1),
    }
    if outcome.billed:
        figures["billed"] = round(outcome.billed, 4)
    if outcome.latencies_ns:
        figures["requests"] = len(outcome.latencies_ns)
        figures |= {f"p{percent}_ms": round(outcome.latency_ns(percent) / MS, 2) for percent in (95, 99)}
    return figures
