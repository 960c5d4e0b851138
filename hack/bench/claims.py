"""Measure ResourceClaims beside slices, on simulated GPUs: python -m hack.bench.claims

The real agent runs between stand-ins for the kubelet and the API server, which share its two cores.
"""

import asyncio
import sys
import tempfile
import time
from collections.abc import Awaitable, Iterator
from pathlib import Path

import click
import numpy as np

from fairslice.core.allocation.slices import slice_ids
from fairslice.core.units import GIB, MIB
from fairslice.sim.machine import Card
from hack.bench.placement import table
from hack.cluster.waiting import wait_until
from hack.harness.kubernetes_node import KubernetesNode, owner_of
from hack.harness.standalone import WORKLOAD

AT_ONCE, GPUS, SLICES_EACH = 40, 4, 6
MOST_P99_MS = 100


def burst_ms(node: KubernetesNode, number: int) -> list[float]:
    """The time of each call, from the moment at which all were sent."""

    async def timed(call: Awaitable[object]) -> float:
        began_s = time.perf_counter()
        await call
        return 1000 * (time.perf_counter() - began_s)

    async def all_at_once() -> list[float]:
        return await asyncio.gather(*map(timed, calls))

    names, calls = [f"pod-{number}-{each}" for each in range(AT_ONCE)], []
    for place, name in enumerate(names):
        gpu = node.machine.uuids[place % GPUS]
        if node.uses_dra:
            calls.append(node.dra.call("NodePrepareResources", node.create_claim(name, {gpu: SLICES_EACH})))
        else:
            ids = slice_ids(gpu, (place // GPUS + 1) * SLICES_EACH)[-SLICES_EACH:]
            node.create_pod(name, SLICES_EACH)
            calls.append(node.kubelet.allocate(owner_of(name), ids))
    time.sleep(0.3)  # a kubelet makes a pod's folders first
    times_ms = node.background.run(all_at_once())
    time.sleep(1)
    for name in names:
        node.delete_pod(name)
    wait_until("the tenants are released", lambda: node.metric("agent_tenants") == 0)
    return times_ms


def shares_and_quota(node: KubernetesNode, seconds: float) -> Iterator[str]:
    gpu, programs = node.machine.uuids[0], []
    for name, count, share in (("small", 16, 0.2), ("large", 40, 0.6)):
        if node.uses_dra:
            claim = node.create_claim(name, {gpu: count}, time=str(round(1000 * share)))
            folder = node.background.run(node.dra.prepare(claim))
        else:
            folder = node.admit_pod(name, count, {"time-share": share}, gpu)
        programs.append(node.container(folder, gpu, *WORKLOAD, "--kernel-us=2000", "--fill-mib=2"))
        programs[-1].hear()
    time.sleep(2)
    parts = node.measure(seconds, [[each.pid] for each in programs])
    yield f"{100 * abs(parts[0] / sum(parts) - 0.25):.2f}"
    yield f"{node.machine.snapshot(0).process(programs[0].pid).memory_bytes // MIB:,}"


@click.command(help=__doc__)
@click.option("--bursts", type=click.IntRange(1), default=10, show_default=True)
@click.option("--seconds", default=10.0, show_default=True, help="For how long shares are measured.")
def main(bursts: int, seconds: float) -> None:
    rows, p99_ms = [], 0.0
    for name, api in (("Slices: Allocate (baseline)", "device-plugin"), ("Claims: Prepare", "dra")):
        with (
            tempfile.TemporaryDirectory() as folder,
            KubernetesNode(Path(folder), [Card(16 * GIB)] * GPUS, api=api) as node,
        ):
            node.start_agent()
            median_ms, p99_ms = np.percentile([burst_ms(node, number) for number in range(bursts)], [50, 99])
            rows.append([name, f"{median_ms:.0f}", f"{p99_ms:.0f}", *shares_and_quota(node, seconds)])
    headings = ["", "Median, ms", "p99, ms", "Share error, points", "Held under a quota of 4,096 MiB"]
    table(f"{AT_ONCE} calls at once, {bursts} times:", headings, rows)
    if p99_ms > MOST_P99_MS:
        sys.exit(f"MISSED: Prepare's p99 is above {MOST_P99_MS} ms")


if __name__ == "__main__":
    main()
