"""Runs the real fair queue in virtual time."""

from fairslice.sim.gpu.model import Model
from fairslice.sim.gpu.scenario import Scenario
from tests.core.arbitration.waterfill import water_fill

LAUNCH_BOUND = {"kernelUs": 104, "gapUs": 256}  # 40% busy alone


def tenant(share, **more):
    return {"timeShare": share, **more}


def model(tenants, seconds=10, bare=False, **settings):
    named = [{"name": f"t{place}", **each} for place, each in enumerate(tenants)]
    scenario = Scenario.model_validate({"version": 1, "seconds": seconds, "tenants": named, **settings})
    return Model(scenario, bare)


def run(*arguments, **settings):
    return list(model(*arguments, **settings).run().values())


def busy(outcomes):
    return sum(outcome.received for outcome in outcomes)


def entitled(tenants, capacity=1.0, demands=None):
    shares = [each["timeShare"] for each in tenants]
    weights = [each.get("weight", max(each["timeShare"], 0.01)) for each in tenants]
    limits = [each.get("timeLimit", 1) for each in tenants]
    return water_fill(shares, weights, list(map(min, limits, demands or limits)), capacity)


def error_points(tenants, outcomes, demands=None):
    """The worst tenant's distance from water-filling of the busy time achieved."""
    due = entitled(tenants, busy(outcomes), demands)
    return 100 * max(abs(outcome.received - part) for outcome, part in zip(outcomes, due, strict=True))
