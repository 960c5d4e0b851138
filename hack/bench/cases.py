"""What is measured. Shares are read from the simulated GPU's ledger."""

import itertools
import os
import random
import signal
import statistics
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from fairslice.core.shares import Share, divide
from fairslice.core.units import MS, SECOND
from hack.bench.systems import Bench, Claim, Fairslice, System
from hack.harness import rogue
from hack.harness.standalone import Program

WARM_UP_S = 1.5
TRIAL_S = 0.5
STARTS = 400
LAUNCH_BOUND = "kernel_us=100 gap_us=250"

Figures = dict[str, float]
Misdeed = Callable[[Program, Path, ExitStack], object]  # of a process, or in its tenant's folder
Load = tuple[Claim, str, int]  # with the program's shape and the number of processes


def _received(bench: Bench, system: System, loads: Sequence[Load]) -> tuple[list[float], Figures]:
    groups = [[program.pid for program in bench.start(system, *load)] for load in loads]
    time.sleep(WARM_UP_S)
    before_ns = arbiter_cpu_ns(bench)
    received = bench.node.measure(bench.seconds, groups)
    cpu = (arbiter_cpu_ns(bench) - before_ns) / SECOND / bench.seconds
    return received, {"busy_%": 100 * sum(received)} | (
        {"arbiter_cpu_%": 100 * cpu} if is_ours(system) else {}
    )


def shares(loads: Sequence[Load], bench: Bench, system: System) -> Figures:
    """The error is the worst tenant's distance from its due part of the busy time achieved."""
    received, figures = _received(bench, system, loads)
    claims = {place: Share.of_time(claim.share, claim.limit) for place, (claim, _, _) in enumerate(loads)}
    due = divide(claims, capacity=sum(received))
    return {"error_points": 100 * max(abs(received[place] - due[place]) for place in due)} | figures


def throughput(loads: Sequence[Load], bench: Bench, system: System) -> Figures:
    return _received(bench, system, loads)[1]


def latency(trainers: int, kernel_us: int, bench: Bench, system: System) -> Figures:
    """5 ms requests at 15% load. Each run has the same arrivals."""
    for _ in range(trainers):
        bench.start(system, Claim(0.3), f"kernel_us={kernel_us}")
    shape = f"seed=1 kernel_us=500 depth=10 per_second=30 seconds={3 * bench.seconds}"
    (server,) = bench.start(system, Claim(0.3, latency_sensitive=True), shape)
    time.sleep(WARM_UP_S)
    server.tell()
    percentiles = statistics.quantiles(server.hear(), n=100)
    return {"p95_ms": percentiles[94] / MS, "p99_ms": percentiles[98] / MS}


def stall(misdeed: Misdeed, bench: Bench, system: System) -> Figures:
    """A neighbour's longest wait for a kernel of 500 us to finish, in each of many trials."""
    if not is_ours(system):
        return {}
    (neighbour,) = bench.start(system, Claim(0.3), "kernel_us=500")
    environment, stalls_ns = system.environment(Claim(0.6)), []
    for _ in range(round(2 * bench.seconds)):
        victim = bench.node.bare(str(bench.load), "kernel_us=1000", **environment)
        victim.hear()
        time.sleep(random.uniform(0.1, 0.2))
        with ThreadPoolExecutor() as pool, ExitStack() as stack:
            done = pool.submit(misdeed, victim, Path(environment["LD_PRELOAD"]).parent, stack)
            stalls_ns.append(_longest_stall_ns(bench, neighbour, done))
        victim.end()
    return {"median_ms": statistics.median(stalls_ns) / MS, "worst_ms": max(stalls_ns) / MS}


def _longest_stall_ns(bench: Bench, program: Program, misdeed: Future[object]) -> int:
    first_seen_ns: dict[int, int] = {}  # by the number of kernels done
    until_s = time.monotonic() + TRIAL_S
    while time.monotonic() < until_s or not misdeed.done():
        card = bench.node.machine.snapshot()
        first_seen_ns.setdefault(card.process(program.pid).kernels_done, card.now_ns)
        time.sleep(0.002)
    misdeed.result()
    return max(b - a for a, b in itertools.pairwise([*first_seen_ns.values(), card.now_ns]))


def _flood(connections: int, victim: Program, folder: Path, stack: ExitStack) -> None:
    socks, until_s = rogue.crowd(stack, folder, connections), time.monotonic() + TRIAL_S
    while time.monotonic() < until_s:
        rogue.clamour(socks)
        time.sleep(0.001)


def call_costs(bench: Bench, system: System) -> Figures:
    environment = system.environment(Claim(0.3)) | {
        "LD_LIBRARY_PATH": str(bench.null_driver.parent),
        "CUDA_VISIBLE_DEVICES": bench.node.machine.uuids[0],
    }
    with Program([str(bench.calls)], environment) as program:
        return {f"{name}_ns": value for name, value in program.hear().items()}


def start_up(bench: Bench, system: System) -> Figures:
    environment, times_ns = system.environment(Claim(0.3)), []
    for _ in range(STARTS):
        began_ns = time.monotonic_ns()
        os.waitpid(os.posix_spawnp("true", ["true"], environment), 0)
        times_ns.append(time.monotonic_ns() - began_ns)
    return {"median_ms": statistics.median(times_ns) / MS}


def idle_arbiter(bench: Bench, system: System) -> Figures:
    """Two tenants with contexts and no work, and no scrapes."""
    if not is_ours(system):
        return {}
    for _ in range(2):
        bench.start(system, Claim(0.3), "per_second=1")
    time.sleep(5)  # while the agent settles their memory with NVML
    before = _arbiter_stat(bench)[2]
    time.sleep(bench.seconds)
    return {"wake_ups": _arbiter_stat(bench)[2] - before}


def is_ours(system: System) -> bool:
    return isinstance(system, Fairslice)


def _arbiter_stat(bench: Bench) -> list[int]:
    """Nanoseconds run, nanoseconds queued, and times scheduled."""
    return list(map(int, Path(f"/proc/{bench.node.arbiter_pid()}/schedstat").read_text().split()))


def arbiter_cpu_ns(bench: Bench) -> int:
    return _arbiter_stat(bench)[0]


def _one_two_four(*shapes: str) -> Callable[[Bench, System], Figures]:
    return partial(
        shares, [(Claim(share), shape, 1) for share, shape in zip((0.1, 0.2, 0.4), shapes, strict=True)]
    )


CASES: dict[str, Callable[[Bench, System], Figures]] = {
    "1:2:4, kernels of 50 ms, 1 ms, 100 us": _one_two_four(
        "kernel_us=50000", "kernel_us=1000", "kernel_us=100"
    ),
    "1:2:4, kernels of 100 us, 1 ms, 50 ms": _one_two_four(
        "kernel_us=100", "kernel_us=1000", "kernel_us=50000"
    ),
    "1:2:4, kernels of 1 ms, 300 us, 100 us": _one_two_four(
        "kernel_us=1000", "kernel_us=300", "kernel_us=100"
    ),
    "1:2:4, graphs of 50, 20, 5 kernels": _one_two_four(*(f"kernel_us=100 graph={n}" for n in (50, 20, 5))),
    "1:2:4, a sync after each kernel of 50, 5, 1 ms": _one_two_four(
        *(f"kernel_us={us} depth=1" for us in (50000, 5000, 1000))
    ),
    "1:2:4, one kernel that varies from 0.1 to 9.9 ms": _one_two_four(*["kernel_us=5000 spread=0.98"] * 3),
    "1:1, one process against eight": partial(
        shares, [(Claim(0.3), "kernel_us=1000", 1), (Claim(0.3), "kernel_us=1000", 8)]
    ),
    "alone": partial(throughput, [(Claim(0.1), "kernel_us=100", 1)]),
    "alone, launch-bound": partial(throughput, [(Claim(0.1), LAUNCH_BOUND, 1)]),
    "alone, with a limit of 0.3": partial(throughput, [(Claim(0.1, limit=0.3), "kernel_us=1000", 1)]),
    "two launch-bound": partial(throughput, [(Claim(0.5), LAUNCH_BOUND, 1)] * 2),
    "launch-bound beside saturating": partial(
        throughput, [(Claim(0.5), LAUNCH_BOUND, 1), (Claim(0.5), "kernel_us=1000", 1)]
    ),
    "requests, alone": partial(latency, 0, 0),
    "requests, beside two trainers": partial(latency, 2, 1000),
    "requests, beside one trainer with kernels of 50 ms": partial(latency, 1, 50_000),
    "stall, beside one that is killed": partial(stall, lambda victim, *_: victim.kill()),
    "stall, beside one that is stopped": partial(
        stall, lambda victim, *_: victim.send_signal(signal.SIGSTOP)
    ),
    "stall, beside a flood on 30 connections": partial(stall, partial(_flood, 30)),
    "stall, beside a flood on 2,000 connections": partial(stall, partial(_flood, 2000)),
    "calls, over a driver that does nothing": call_costs,
    "start of a program that never uses CUDA": start_up,
    "idle arbiter": idle_arbiter,
}
