import statistics
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import click
import yaml

from hack.mixes.generate import mix
from hack.mixes.judge import Verdict, judge, misses
from hack.mixes.shrink import as_document, shrink


@click.group()
def main() -> None:
    """Random mixes of tenants under the real fair queue, in virtual time."""


@main.command()
@click.option("--first", default=0, show_default=True, help="The first seed.")
@click.option("--count", default=100, show_default=True, type=click.IntRange(1))
@click.option("--jobs", type=click.IntRange(1), help="Processes to use. By default, one for each core.")
def search(first: int, count: int, jobs: int | None) -> None:
    """List the mixes that fail, and sum all of them up. The status is 1 if any fails."""
    seeds, verdicts = range(first, first + count), list[Verdict]()
    with ProcessPoolExecutor(jobs) as pool:
        for seed, verdict in zip(seeds, pool.map(judge, map(mix, seeds)), strict=True):
            verdicts.append(verdict)
            for name, kind in sorted(verdict.faults()):
                ratio = (verdict.speeds if kind == "promise" else verdict.bills)[name]
                click.echo(f"{seed} {name} {kind} {ratio:.2f}")
    click.echo(f"\nIn a MODEL of {count} mixes:")
    for kind in ("promise", "bill"):
        failed = sum(any(each == kind for _, each in verdict.faults()) for verdict in verdicts)
        click.echo(f"  mixes in which a {kind} is missed: {failed}")
    for title, ratios in {
        "speed over the promise": [each for verdict in verdicts for each in verdict.speeds.values()],
        "bill over the work": [each for verdict in verdicts for each in verdict.bills.values()],
        "throughput over the bare driver's": [verdict.throughput for verdict in verdicts],
    }.items():
        click.echo(
            f"  {title}: {min(ratios):.2f} to {max(ratios):.2f}, median {statistics.median(ratios):.2f}"
        )
    raise SystemExit(any(verdict.faults() for verdict in verdicts))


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
