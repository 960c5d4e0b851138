"""Measure what profiles do to `pack`, in a model: python -m hack.bench.profiles FOLDER

FOLDER is as for hack.bench.placement. The trace records no use, so each pod draws one of four profiles. Every
other node is hybrid. Reports come at once, and a GPU with more work than time slows all its tenants alike.
"""

import random
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import click
import numpy as np

from fairslice.core.placement.model import WHOLE_MILLI, Load, Node, Request
from fairslice.core.placement.placer import Placer
from fairslice.core.reports.profiles import Profile
from fairslice.sim.placement import workload
from fairslice.sim.placement.trace import capacity_milli, gpu_milli, read_nodes, read_pods
from hack.bench.placement import FIRST_SEED, table

PROFILES = (
    Profile(category="saturating", demand=1, width=1),
    Profile(category="narrow", demand=0.9, width=0.25),
    Profile(category="bursty", demand=0.4, width=1),
    Profile(category="light", demand=0.05, width=1),
)


def fill(nodes: Sequence[Node], pods: Sequence[Request], seed: int, remembers: bool) -> tuple[float, float]:
    """Percents when 100% has arrived: of the GPUs allocated, and of the sharing pods' work that is done."""
    rng, placer, capacity = random.Random(seed), Placer(), capacity_milli(nodes)
    arrivals, order = workload.fill(pods, capacity, rng), rng.sample(nodes, len(nodes))
    hybrid, gpus_of = {node.name for node in order[::2]}, {node.name: node.gpus for node in order}
    for node in order:
        placer.cluster.set_node(node)
    work, demand = defaultdict[tuple[str, str], float](float), defaultdict[tuple[str, str], float](float)

    def report(name: str) -> None:
        loads = {gpu.uuid: Load(work[name, gpu.uuid], name in hybrid) for gpu in gpus_of[name]}
        placer.cluster.report(name, {uuid: load.work for uuid, load in loads.items()}, at_ns=0)
        placer.cluster.expect(name, loads)

    for name in gpus_of:
        report(name)
    arrived_milli = allocated_milli = 0
    for index, (request, _) in enumerate(arrivals):
        if (arrived_milli := arrived_milli + gpu_milli(request)) > capacity:
            break
        profile = rng.choice(PROFILES)
        placer.observe(request)
        if best := placer.rank(request, 0, profile=profile if remembers else None).best():
            placer.cluster.reserve(index, best)
            allocated_milli += gpu_milli(request)
            for uuid in best.gpus:
                work[best.node, uuid] += profile.load(best.node in hybrid)
                demand[best.node, uuid] += profile.demand * (gpu_milli(request) < WHOLE_MILLI)
            report(best.node)
    done = sum(demand[gpu] / max(work[gpu], 1) for gpu in demand)
    return 100 * allocated_milli / capacity, 100 * done / sum(demand.values())


@click.command(help=__doc__)
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--seeds", type=click.IntRange(1), default=3, show_default=True)
def main(folder: Path, seeds: int) -> None:
    nodes, rows = read_nodes(folder / "openb_node_list_gpu_node.csv"), []
    for trace in ("default", "gpushare100"):
        pods = read_pods(folder / f"openb_pod_list_{trace}.csv")
        runs = [[fill(nodes, pods, FIRST_SEED + n, each) for each in (False, True)] for n in range(seeds)]
        rows.append([trace, *(f"{figure:.1f}" for figure in np.mean(runs, axis=0).T.flat)])
    headings = ["Trace", "Allocated: without", "With profiles", "Work done: without", "With profiles"]
    table(f"Percents at 100% arrived, {seeds} seeds:", headings, rows)


if __name__ == "__main__":
    main()
