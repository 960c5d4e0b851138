import itertools
import statistics
import tempfile
from collections.abc import Iterable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import click
import yaml

from fairslice.core.units import GIB
from fairslice.sim.gpu.scenario import Scenario
from fairslice.sim.machine import Card
from hack.mixes.generate import MOST_GPUS, mix
from hack.mixes.judge import LEAST_REAL_SPEED, LEAST_SPEED, Verdict, judge, listed_cases, misses
from hack.mixes.replay import is_playable, replay
from hack.mixes.shrink import as_document, shrink
from hack.standalone import Node


@click.group()
def main() -> None:
    """Random mixes of tenants under the real fair queue."""


@main.command()
@click.option("--first", default=0, show_default=True, help="The first seed.")
@click.option("--count", default=100, show_default=True, type=click.IntRange(1))
@click.option("--jobs", type=click.IntRange(1), help="Processes to use. By default, one for each core.")
def search(first: int, count: int, jobs: int | None) -> None:
    """List the mixes that fail in virtual time, and sum all of them up. The status is 1 if any fails."""
    seeds = range(first, first + count)
    with ProcessPoolExecutor(jobs) as pool:
        verdicts = zip(map(str, seeds), pool.map(_judge_seed, seeds), strict=True)
        failed = _sum_up("In a MODEL", verdicts, LEAST_SPEED)
    raise SystemExit(failed)


def _judge_seed(seed: int) -> Verdict:
    return judge(mix(seed))


@main.command("replay")
@click.argument("names", nargs=-1)
@click.option("--count", default=30, show_default=True, help="Of generated mixes, after the listed cases.")
def replay_command(names: tuple[str, ...], count: int) -> None:
    """Run mixes in real time on the simulated GPU, and show the model's figures beside theirs.

    NAMES are seeds, or cases in hack/mixes/cases. With none it runs all the cases, and then the first mixes
    that two cores can play.
    """
    cases = listed_cases()
    playable = (seed for seed in itertools.count() if is_playable(mix(seed)))
    names = names or (*cases, *map(str, itertools.islice(playable, count)))
    with tempfile.TemporaryDirectory() as folder, Node(Path(folder), [Card(80 * GIB)] * MOST_GPUS) as node:
        node.start_agent()
        verdicts = ((name, _compare(node, name, cases.get(name) or mix(int(name)))) for name in names)
        failed = _sum_up("On the SIMULATED GPU", verdicts, LEAST_REAL_SPEED)
    raise SystemExit(failed)


def _compare(node: Node, name: str, scenario: Scenario) -> Verdict:
    plans = [plan.model_copy(update={"pool": "default"}) for plan in scenario.tenants]
    scenario = scenario.model_copy(update={"tenants": tuple(plans), "pools": ()})
    real, modelled = replay(node, scenario), judge(scenario)
    click.echo(f"{name}: throughput {real.throughput:.2f} ({modelled.throughput:.2f} in the model)")
    for tenant in sorted(
        real.speeds.keys() & real.bills.keys() & modelled.speeds.keys() & modelled.bills.keys()
    ):
        click.echo(
            f"    {tenant}: speed {real.speeds[tenant]:.2f} ({modelled.speeds[tenant]:.2f}), "
            f"bill {real.bills[tenant]:.2f} ({modelled.bills[tenant]:.2f})"
        )
    return real


def _sum_up(where: str, named: Iterable[tuple[str, Verdict]], least_speed: float) -> bool:
    verdicts, failures = list[Verdict](), {"promise": 0, "bill": 0}
    for name, verdict in named:
        verdicts.append(verdict)
        faults = verdict.faults(least_speed)
        for tenant, kind in sorted(faults):
            ratio = (verdict.speeds if kind == "promise" else verdict.bills)[tenant]
            click.echo(f"{name} {tenant} {kind} {ratio:.2f}")
        for kind in {kind for _, kind in faults}:
            failures[kind] += 1
    click.echo(f"\n{where}, of {len(verdicts)} mixes:")
    for kind, failed in failures.items():
        click.echo(f"  mixes in which a {kind} is missed: {failed}")
    for title, ratios in {
        "each mix's worst speed over the promise": [
            min(each.speeds.values(), default=1) for each in verdicts
        ],
        "each tenant's bill over its work": [bill for each in verdicts for bill in each.bills.values()],
        "throughput over the bare driver's": [each.throughput for each in verdicts],
    }.items():
        ratios.sort()
        low, high = ratios[len(ratios) // 100], ratios[-1 - len(ratios) // 100]
        click.echo(
            f"  {title}: {ratios[0]:.2f} to {ratios[-1]:.2f}, median {statistics.median(ratios):.3f}, "
            f"first and last percentiles {low:.2f} and {high:.2f}"
        )
    return any(failures.values())


@main.command("shrink")
@click.argument("seed", type=int)
@click.argument("tenant")
@click.argument("kind", type=click.Choice(["promise", "bill"]))
@click.argument("path", type=click.Path(dir_okay=False, path_type=Path))
def shrink_command(seed: int, tenant: str, kind: str, path: Path) -> None:
    """Write the smallest scenario that keeps a failure, as `search` listed it, to PATH."""
    if not misses(mix(seed), tenant, kind):
        raise click.ClickException(f"in mix {seed}, no {kind} of {tenant} is missed")
    smallest = shrink(mix(seed), lambda scenario: misses(scenario, tenant, kind))
    path.write_text(yaml.safe_dump(as_document(smallest), sort_keys=False, default_flow_style=None))
    click.echo(f"To see it: fairslice simulate gpu {path}")


if __name__ == "__main__":
    main()
