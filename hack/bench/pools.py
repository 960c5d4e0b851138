"""Time one pass over the pools, on Alibaba's 2023 GPU trace: python -m hack.bench.pools FOLDER

FOLDER holds openb_node_list_gpu_node.csv and openb_pod_list_gpuspec33.csv. The table of
docs/explanation/benchmarks.md goes to standard output. The exit status is 1 if a pass that is not the first
at 10,000 nodes takes a second or more.
"""

import dataclasses
import gc
import itertools
import random
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import click

from fairslice.cli.controller import GC_THRESHOLDS
from fairslice.core.errors import InputError
from fairslice.core.placement.model import WHOLE_MILLI, Node, Request
from fairslice.core.pools.decide import Decider, decide
from fairslice.core.pools.model import (
    NON_PREEMPTIBLE_PRIORITY,
    Decisions,
    Gang,
    PoolLimits,
    PoolPod,
    Snapshot,
)
from fairslice.core.units import SECOND
from fairslice.sim.placement.trace import read_nodes, read_pods

WAITING_PODS, POOLS, PARENTS, GANG_SIZE = 10_000, 100, 10, 1_000
LARGE_NODES, LARGE_WAITING_PODS = 10_000, 100_000
TARGET_SECONDS = 1.0
NOW_NS = 100_000 * SECOND
LOW = 50
WORKER = Request(cpu_milli=4_000, host_memory_mib=16_384, slices=WHOLE_MILLI)


class Cases:
    def __init__(
        self, nodes: Sequence[Node], requests: Sequence[Request], waiting_pods: int = WAITING_PODS
    ) -> None:
        self._waiting_pods = waiting_pods
        self._nodes, self._random, self._count = nodes, random.Random(42), 0
        self._requests = [request for request in requests if request.gpus]
        # Nine teams in each of ten departments, with four fifths of the GPUs guaranteed.
        each_gpus = 0.8 * sum(len(node.gpus) for node in nodes) / (POOLS - PARENTS)
        self._teams = [f"team-{index}" for index in range(POOLS - PARENTS)]
        self._pools = {
            f"department-{index}": PoolLimits(None, each_gpus * len(self._teams) / PARENTS)
            for index in range(PARENTS)
        } | {
            team: PoolLimits(f"department-{index % PARENTS}", each_gpus, 1 + index % 3, 4 * each_gpus)
            for index, team in enumerate(self._teams)
        }
        self._pools_for_gang = {"training": PoolLimits(None, GANG_SIZE)} | {
            name: dataclasses.replace(terms, guarantee_gpus=terms.guarantee_gpus / 2)
            for name, terms in self._pools.items()
        }

    def __iter__(self) -> Iterator[tuple[str, Snapshot]]:
        half = len(self._teams) // 2
        everyone, borrowers = self._running(self._teams), self._running(self._teams[:half])
        yield "Full cluster, nothing waits (baseline)", self._snapshot(everyone)
        yield "Empty cluster", self._snapshot(self._waiting(self._teams, firm_part=0.3))
        yield "Full cluster", self._snapshot(everyone + self._waiting(self._teams, firm_part=0))
        preempting = self._snapshot(borrowers + self._waiting(self._teams[half:], firm_part=1))
        yield "Half the pools take their guarantees back", preempting
        yield "The pass after that", _with_promises(preempting)
        yield "Gang, empty cluster", self._with_gang([], LOW)
        yield "Gang, full cluster, room kept", self._with_gang(everyone, LOW)
        yield (
            "Gang, full cluster, preempting",
            (preempting := self._with_gang(borrowers, NON_PREEMPTIBLE_PRIORITY)),
        )
        yield "The pass after that", _with_promises(preempting)

    def at_rest(self) -> Iterator[tuple[str, Snapshot, Decider]]:
        """Clusters that have filled up, each with the `Decider` that has followed it."""
        for name, firm_part in ("All work is preemptible", 0), ("A third is non-preemptible", 1 / 3):
            snapshot, decider = (
                self._snapshot(self._waiting(self._teams, firm_part, 8 * self._waiting_pods // 5)),
                Decider(),
            )
            for _ in range(3):
                snapshot = _carried_out(snapshot, decider.decide(snapshot), self._random)
            yield name, snapshot, decider

    def changed(self, snapshot: Snapshot) -> Snapshot:
        """Five bound pods have ended, and five more wait."""
        ended = self._random.sample([pod.key for pod in snapshot.pods if pod.placements], 5)
        pods = [pod for pod in snapshot.pods if pod.key not in ended] + self._waiting(self._teams, 0, 5)
        return dataclasses.replace(snapshot, now_ns=snapshot.now_ns + SECOND, pods=pods)

    def _snapshot(self, pods: Sequence[PoolPod]) -> Snapshot:
        return Snapshot(NOW_NS, self._pools, self._nodes, pods)

    def _with_gang(self, running: list[PoolPod], priority: int) -> Snapshot:
        gang = Gang("training/model", GANG_SIZE)
        members = [
            PoolPod(f"worker-{rank}", "training", priority, 0, (WORKER,), gang=gang)
            for rank in range(GANG_SIZE)
        ]
        return Snapshot(NOW_NS, self._pools_for_gang, self._nodes, running + members)

    def _waiting(self, teams: Sequence[str], firm_part: float, count: int = 0) -> list[PoolPod]:
        draw, first = self._random, self._count
        self._count += count or self._waiting_pods
        return [
            PoolPod(
                f"pod-{index}",
                draw.choice(teams),
                NON_PREEMPTIBLE_PRIORITY if draw.random() < firm_part else LOW,
                NOW_NS - draw.randrange(7200) * SECOND,
                (draw.choice(self._requests),),
            )
            for index in range(first, self._count)
        ]

    def _running(self, teams: Sequence[str]) -> list[PoolPod]:
        """As much preemptible work of these teams as fits."""
        offered = self._waiting(teams, firm_part=0) + self._waiting(teams, firm_part=0)
        promises = decide(self._snapshot([pod._replace(created_ns=NOW_NS) for pod in offered])).promises
        return [
            pod._replace(
                placements=promise.placements, started_ns=NOW_NS - self._random.randrange(7200) * SECOND
            )
            for pod in offered
            if (promise := promises.get(pod.key))
        ]


def _with_promises(snapshot: Snapshot) -> Snapshot:
    promises = decide(snapshot).promises
    pods = [pod._replace(promise=promises.get(pod.key)) for pod in snapshot.pods]
    return dataclasses.replace(snapshot, now_ns=snapshot.now_ns + SECOND, pods=pods)


def _carried_out(snapshot: Snapshot, decisions: Decisions, draw: random.Random) -> Snapshot:
    """Victims go at once. Whatever has been promised a place is bound there, and has run for a while."""
    evicted = {each.victim for each in decisions.evictions}
    pods = [
        pod._replace(placements=promise.placements, started_ns=NOW_NS - draw.randrange(7200) * SECOND)
        if (promise := decisions.promises.get(pod.key))
        else pod
        for pod in snapshot.pods
        if pod.key not in evicted
    ]
    return dataclasses.replace(snapshot, pods=pods)


def _timed(work: Callable[[Snapshot], Decisions], snapshot: Snapshot) -> tuple[float, Decisions]:
    began_s = time.process_time()
    decisions = work(snapshot)
    return time.process_time() - began_s, decisions


def large_cluster(nodes: Sequence[Node], requests: Sequence[Request], runs: int) -> float:
    """Returns the time of the slowest pass that follows another."""
    copies = (
        dataclasses.replace(node, name=f"{node.name}-{copy}") for copy in itertools.count() for node in nodes
    )
    cases, worst_s = Cases(list(itertools.islice(copies, LARGE_NODES)), requests, LARGE_WAITING_PODS), 0.0
    print(
        "\n| 10,000 nodes | Bound | Waiting | A first pass (baseline) | After a small change: median | "
        "Worst |"
    )
    print("|---|--:|--:|--:|--:|--:|")
    for name, snapshot, decider in cases.at_rest():
        first_s, seconds = _timed(decide, snapshot)[0], []
        for _ in range(runs):
            snapshot = cases.changed(snapshot)
            took_s, decisions = _timed(decider.decide, snapshot)
            snapshot = _carried_out(snapshot, decisions, random.Random(0))
            seconds.append(took_s)
        counts = sum(bool(pod.placements) for pod in snapshot.pods), len(decisions.waits)
        _print_row(name, counts, (first_s, statistics.median(seconds), max(seconds)))
        worst_s = max(worst_s, *seconds)
    return worst_s


def _print_row(name: str, counts: Sequence[int], seconds: Sequence[float]) -> None:
    cells = [name, *(f"{count:,}" for count in counts), *(f"{each:.2f} s" for each in seconds)]
    print("|", " | ".join(cells), "|", flush=True)


@click.command(help=__doc__)
@click.argument("folder", type=click.Path(path_type=Path))
@click.option("--runs", type=click.IntRange(1), default=5, show_default=True)
def main(folder: Path, runs: int) -> None:
    try:
        nodes = read_nodes(folder / "openb_node_list_gpu_node.csv")
        requests = read_pods(folder / "openb_pod_list_gpuspec33.csv")
    except InputError as error:
        raise click.UsageError(str(error)) from None
    gc.set_threshold(*GC_THRESHOLDS)  # as the controller does
    print("| Case | Bound | Waiting | Ready | Evicted | CPU, median | CPU, worst |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    worst = 0.0
    for name, snapshot in Cases(nodes, requests):
        seconds, (decisions, *_) = zip(*(_timed(decide, snapshot) for _ in range(runs)), strict=True)
        bound = sum(bool(pod.placements) for pod in snapshot.pods)
        counts = bound, len(snapshot.pods) - bound, len(decisions.ready), len(decisions.evictions)
        _print_row(name, counts, (statistics.median(seconds), max(seconds)))
        worst = max(worst, *seconds)
    sys.exit(max(worst, large_cluster(nodes, requests, runs)) >= TARGET_SECONDS)


if __name__ == "__main__":
    main()
