"""A mix in real time: real processes on the simulated GPU, under the real agent, arbiter and interposer."""

import itertools
import json
import math
import sys
import time

from fairslice.core.units import MS, SECOND
from fairslice.sim.gpu.promise import over_promise
from fairslice.sim.gpu.scenario import Scenario, TenantPlan
from hack.bench.systems import Bare, Claim, Fairslice, System
from hack.harness.standalone import Node, Program
from hack.mixes.judge import AMPLE, Verdict, briefly, over_work

HEAD_START_NS = 50 * MS
# What two cores can play without being the bottleneck themselves.
MOST_PROCESSES, MOST_WAKE_UPS_PER_S, LONGEST_SECONDS = 12, 8000, 6

_serials = itertools.count(1)


def is_playable(scenario: Scenario) -> bool:
    def wake_ups_per_s(plan: TenantPlan) -> float:
        if plan.gap_us:
            return plan.processes * 1e6 / plan.gap_us
        return 1e6 / (plan.kernel_us * plan.depth)

    plans = scenario.tenants
    return (
        sum(plan.processes * len(plan.gpus) for plan in plans) <= MOST_PROCESSES
        and sum(map(wake_ups_per_s, plans)) <= MOST_WAKE_UPS_PER_S
        and scenario.seconds <= LONGEST_SECONDS
    )


def replay(node: Node, scenario: Scenario) -> Verdict:
    """A standalone agent knows no pools, so all the tenants are in one."""
    run = _Run(node, Fairslice(node), scenario)
    got = run.measure(scenario.seconds)
    bills = run.bills()
    node.end_programs()
    bare = _Run(node, Bare(), scenario).measure(briefly(scenario).seconds)
    node.end_programs()
    speeds = {plan.name: _over_promise(node, scenario, plan, got[plan.name]) for plan in scenario.tenants}
    ours, theirs = (
        sum(each[plan.name] * len(plan.gpus) for plan in scenario.tenants) for each in (got, bare)
    )
    return Verdict({name: each for name, each in speeds.items() if each is not None}, bills, ours / theirs)


def _over_promise(node: Node, scenario: Scenario, plan: TenantPlan, received: float) -> float | None:
    if plan.requests or not plan.time_share:
        return over_promise(scenario, plan, received)
    run = _Run(node, Bare(), scenario.model_copy(update={"tenants": (plan,)}))
    work_ns, run_ns = received * scenario.seconds * SECOND, scenario.seconds * SECOND
    while (left_ns := work_ns - run.work_ns(plan)) >= 0 and run.elapsed_ns < run_ns * min(
        1, AMPLE * plan.time_share
    ):
        time.sleep(min(max(MS, left_ns), 50 * MS) / SECOND)
    took_ns = run.elapsed_ns
    node.end_programs()
    return took_ns / run_ns / plan.time_share


class _Run:
    def __init__(self, node: Node, system: System, scenario: Scenario) -> None:
        self._node, self._plans = node, scenario.tenants
        self._names = {plan.name: f"tenant-{next(_serials)}" for plan in self._plans}
        self._players = {plan.name: self._start(system, scenario, plan) for plan in self._plans}
        everyone = [player for players in self._players.values() for _, player in players]
        for player in everyone:
            player.hear()
        self._began_ns = time.monotonic_ns() + HEAD_START_NS
        for player in everyone:
            player.tell(str(self._began_ns))

    @property
    def elapsed_ns(self) -> int:
        return time.monotonic_ns() - self._began_ns

    def work_ns(self, plan: TenantPlan, spinning: bool = False) -> float:
        """By the simulated GPU's ledger, averaged over the tenant's GPUs."""
        uses = [self._node.machine.snapshot(gpu).process(each.pid) for gpu, each in self._players[plan.name]]
        return sum(use.busy_ns + spinning * use.stalled_ns for use in uses) / len(plan.gpus)

    def measure(self, seconds: float) -> dict[str, float]:
        time.sleep(seconds - self.elapsed_ns / SECOND)
        return {plan.name: self.work_ns(plan) / self.elapsed_ns for plan in self._plans}

    def bills(self) -> dict[str, float]:
        """Each over the tenant's work. It ends the players."""
        for players in self._players.values():
            for _, player in players:
                player.end()
        time.sleep(1.2)  # a scrape may be served figures that are a second old
        billed_s = dict.fromkeys(self._names.values(), 0.0)
        for sample in self._node.samples("container_gpu_seconds_total"):
            billed_s[sample.labels["container"]] = billed_s.get(sample.labels["container"], 0) + sample.value
        return {
            plan.name: over_work(
                billed_s[self._names[plan.name]] * SECOND / len(plan.gpus),
                self.work_ns(plan),
                self.work_ns(plan, spinning=True),
            )
            for plan in self._plans
            if self.work_ns(plan) > MS
        }

    def _start(self, system: System, scenario: Scenario, plan: TenantPlan) -> list[tuple[int, Program]]:
        gpus, name = ",".join(map(str, plan.gpus)), self._names[plan.name]
        memory_mib = 512 * plan.processes
        claim = Claim(plan.time_share, plan.time_limit, plan.latency_sensitive, gpus, memory_mib, name)
        environment, players, job = system.environment(claim), [], next(_serials)
        end_ns = math.ceil(scenario.seconds * SECOND)
        part = {"plan": plan.model_dump(by_alias=True), "seed": scenario.seed, "job": job, "end_ns": end_ns}
        for gpu, copy in itertools.product(plan.gpus, range(plan.processes)):
            visible = {"CUDA_VISIBLE_DEVICES": self._node.machine.uuids[gpu]}
            player = self._node.bare(sys.executable, "-m", "hack.mixes.player", **environment, **visible)
            player.tell(json.dumps(part | {"gpu": gpu, "copy": copy}))
            players.append((gpu, player))
        return players
