import itertools
import tempfile
from collections import defaultdict
from collections.abc import Iterable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import click
import yaml

from fairslice.core.units import GIB
from fairslice.sim.gpu.scenario import Scenario
from fairslice.sim.machine import Card
from hack.harness.standalone import Node
from hack.mixes.generate import MOST_GPUS, mix
from hack.mixes.judge import LEAST_REAL_SPEED, LEAST_SPEED, Verdict, judge, listed_cases, misses
from hack.mixes.replay import is_playable, replay
from hack.mixes.shrink import as_document, shrink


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
        verdicts = zip(map(str, seeds), map(mix, seeds), pool.map(_judge_seed, seeds), strict=True)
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
        scenarios = {name: cases.get(name) or mix(int(name)) for name in names}
        verdicts = ((name, each, _compare(node, name, each)) for name, each in scenarios.items())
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


def _sum_up(where: str, named: Iterable[tuple[str, Scenario, Verdict]], least_speed: float) -> bool:
    ratios, failed = defaultdict[str, list[float]](list), False
    for name, scenario, verdict in named:
        for tenant, kind in sorted(verdict.faults(least_speed)):
            ratio, failed = (verdict.speeds if kind == "promise" else verdict.bills)[tenant], True
            click.echo(f"{name} {tenant} {kind} {ratio:.2f}")
        job = "a" if any(len(plan.gpus) > 1 for plan in scenario.tenants) else "no"
        worst = min(verdict.speeds.values(), default=1)
        ratios[f"worst speed over the promise, in mixes with {job} job on several GPUs"].append(worst)
        ratios["throughput over the bare driver's"].append(verdict.throughput)
        for plan in (plan for plan in scenario.tenants if plan.name in verdict.bills):
            processes = "several processes" if plan.processes > 1 else "one process on each GPU"
            ratios[f"bill over the work, of tenants with {processes}"].append(verdict.bills[plan.name])
    click.echo(f"\n{where}:")
    for title, values in sorted(ratios.items()):
        values.sort()
        places = 0, len(values) // 100, len(values) // 2, -1 - len(values) // 100, -1
        click.echo(f"  {title} ({len(values)}): {', '.join(f'{values[place]:.3f}' for place in places)}")
    click.echo(
        "The figures are the least, the first percentile, the median, the last percentile and the most."
    )
    return failed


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
