import os
import shutil
import statistics
import tempfile
import time
from pathlib import Path

import click

import fairslice
from hack.soak.promises import BrokenPromiseError
from hack.soak.run import Outcome, Soak, schedule
from hack.soak.world import World

# A time depends on the machine, so it is judged here and not in the tests' short soak.
SHARES_RETURN_S = 5.0


@click.command()
@click.option("--faults", type=click.IntRange(1), default=200, show_default=True, help="How many faults.")
@click.option("--minutes", type=click.FloatRange(0.1), help="Go on for this long instead.")
@click.option("--seed", default=1, show_default=True, help="Fixes the faults and their order.")
@click.option("--patience", default=120.0, show_default=True, help="Seconds to wait for any recovery.")
@click.option(
    "--api", type=click.Choice(["device-plugin", "dra"]), default="device-plugin", show_default=True
)
def main(faults: int, minutes: float | None, seed: int, patience: float, api: str) -> None:
    """Put a node with SIMULATED GPUs through random faults, and check its promises after each."""
    began_s, folder = time.monotonic(), Path(tempfile.mkdtemp(prefix="soak-"))
    whereabouts = f"The agent's log and state are in {folder}."

    def progress(count: int) -> float:
        return (time.monotonic() - began_s) / (60 * minutes) if minutes else count / faults

    try:
        with World(folder, Path(fairslice.__file__).parent, seed, api) as world:
            outcome = Soak(world, patience, click.echo).run(schedule(seed, progress))
    except BrokenPromiseError as error:
        raise click.ClickException(f"{error}\n{whereabouts}") from None
    late = sum(took_s > SHARES_RETURN_S for took_s in outcome.recoveries_s)
    report(world, outcome, late, time.monotonic() - began_s)
    if late:
        raise click.ClickException(f"shares took over {SHARES_RETURN_S:g} s in {late} rounds\n{whereabouts}")
    shutil.rmtree(folder)


def report(world: World, outcome: Outcome, late: int, took_s: float) -> None:
    (before, after), recoveries_s = outcome.census, outcome.recoveries_s
    click.echo("\nAt the start, and at the end:")
    for what in sorted(before | after):
        click.echo(f"  {before[what]:4} {after[what]:4}  {what}")
    click.echo(
        f"\n{outcome.faults.total()} faults of {len(outcome.faults)} kinds, {outcome.kills} of them kills of "
        f"the agent, took {took_s / 60:.1f} minutes on {os.cpu_count()} cores. The load over the last 1, 5 "
        f"and 15 minutes was {', '.join(f'{each:.1f}' for each in os.getloadavg())}.\n"
        "No quota or limit was exceeded, no pod's process ended, and nothing leaked.\n"
        f"{world.admitted} pods were admitted, and {world.refused} refused.\n"
        f"Shares were seen to hold {statistics.median(recoveries_s):.1f} s after the agent was ready at the "
        f"median, {max(recoveries_s):.1f} s at worst, and after more than {SHARES_RETURN_S:g} s in {late} of "
        f"{len(recoveries_s)} rounds.\n"
        f"A canary's longest stall was {outcome.longest_stall_s:.1f} s."
    )


if __name__ == "__main__":
    main()
