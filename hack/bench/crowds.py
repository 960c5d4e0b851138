"""Many tenants at once, and one whose link to the arbiter keeps breaking."""

import time

from fairslice.core.units import MS, SECOND
from hack.bench.cases import WARM_UP_S, Figures, arbiter_cpu_ns, is_ours
from hack.bench.systems import GPUS, Bench, Claim, System

DECODE_LOOP = "kernel_us=35 spread=0.7 depth=150 pause_us=2000"
LOOK_EVERY_S = 0.02


def decode_loops(bench: Bench, system: System) -> Figures:
    """Four on each GPU."""
    pids = {
        gpu: [bench.start(system, Claim(0.25, gpus=str(gpu)), DECODE_LOOP)[0].pid for _ in range(4)]
        for gpu in range(GPUS)
    }

    def busy_ns() -> int:
        return sum(bench.node.machine.snapshot(gpu).busy_ns for gpu in pids)

    time.sleep(WARM_UP_S)
    began_ns, before_ns, cpu_ns = time.monotonic_ns(), busy_ns(), arbiter_cpu_ns(bench)
    time.sleep(bench.seconds)
    after_ns, cpu_ns, took_ns = busy_ns(), arbiter_cpu_ns(bench) - cpu_ns, time.monotonic_ns() - began_ns
    figures = {"busy_%": 100 * (after_ns - before_ns) / GPUS / took_ns}
    return figures | ({"arbiter_cpu_%": 100 * cpu_ns / took_ns} if is_ours(system) else {})


def longest_wait(bench: Bench, system: System) -> Figures:
    """The longest time in which one of 64 saturating tenants, with shares of 1:2:3, finishes no kernel."""
    claims = [Claim(round((1 + place % 3) / 128, 4), memory_mib=1024, gpus="2") for place in range(64)]
    environments = [system.environment(claim) for claim in claims]
    pids = [bench.run_load(environment, "2", "kernel_us=1000").pid for environment in environments]
    time.sleep(2 * WARM_UP_S)
    first = card = bench.node.machine.snapshot(2)
    last, longest_ns, cpu_ns = dict.fromkeys(pids, (0, first.now_ns)), 0, arbiter_cpu_ns(bench)
    while card.now_ns - first.now_ns < bench.seconds * SECOND:
        time.sleep(LOOK_EVERY_S)
        card = bench.node.machine.snapshot(2)
        for use in (use for use in card.processes if use.alive and use.pid in last):
            longest_ns = max(longest_ns, card.now_ns - last[use.pid][1])
            if use.kernels_done != last[use.pid][0]:
                last[use.pid] = use.kernels_done, card.now_ns
    took_ns = card.now_ns - first.now_ns
    figures = {"longest_wait_ms": longest_ns / MS, "busy_%": 100 * (card.busy_ns - first.busy_ns) / took_ns}
    cpu_ns = arbiter_cpu_ns(bench) - cpu_ns
    return figures | ({"arbiter_cpu_%": 100 * cpu_ns / took_ns} if is_ours(system) else {})


def broken_link(bench: Bench, system: System) -> Figures:
    """A tenant with a share of 0.2 writes nonsense to its socket, every 20 kernels, beside one with 0.8."""
    if not is_ours(system):
        return {}
    (breaker,) = bench.start(system, Claim(0.2), "kernel_us=1000 depth=20 nonsense=1")
    (neighbour,) = bench.start(system, Claim(0.8), "kernel_us=1000")
    time.sleep(WARM_UP_S)
    own, other = bench.node.measure(bench.seconds, [[breaker.pid], [neighbour.pid]])
    return {"own_%": 100 * own, "neighbour_%": 100 * other}


CASES = {
    "crowd: 8 GPUs with 4 decode loops each": decode_loops,
    "crowd: 64 busy tenants": longest_wait,
    "a tenant whose link keeps breaking": broken_link,
}
