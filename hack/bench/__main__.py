import os
import tempfile
from pathlib import Path

import click

from hack.bench import cases, crowds, frameworks, patterns, quota
from hack.bench.outside import NotInstalledError
from hack.bench.systems import CARDS, Bare, Bench, Fairslice, Peer, System
from hack.harness.standalone import Node

CASES = frameworks.CASES | cases.CASES | crowds.CASES | patterns.CASES | quota.CASES


@click.command()
@click.argument("words", nargs=-1)
@click.option("--seconds", default=10.0, show_default=True, help="The length of each measurement.")
@click.option("--peer", type=click.Path(exists=True, path_type=Path), help="Another interposer to compare.")
@click.option("--peer-env", multiple=True, metavar="NAME=VALUE", help=Peer.__doc__)
def main(words: tuple[str, ...], seconds: float, peer: Path | None, peer_env: tuple[str, ...]) -> None:
    """Measure the cases whose names hold any of the WORDS, or all of them."""
    click.echo(
        f"On the SIMULATED GPU, in real time, with {os.cpu_count()} cores at load {os.getloadavg()[0]:.1f}."
    )
    with tempfile.TemporaryDirectory() as folder, Node(Path(folder), CARDS) as node:
        node.start_agent()
        bench = Bench(node, Path(folder), seconds)
        systems: list[System] = [Bare(), Fairslice(node)]
        if peer:
            systems.append(Peer(peer, dict(each.partition("=")[::2] for each in peer_env)))
        for name, case in CASES.items():
            if not words or any(word in name for word in words):
                click.echo(f"\n{name}")
                for system in systems:
                    try:
                        figures = "   ".join(
                            f"{what} {value:.2f}" for what, value in case(bench, system).items()
                        )
                    except NotInstalledError as error:
                        figures = str(error)
                    except EOFError:
                        if not isinstance(system, Peer):
                            raise
                        figures = "the program did not run under it"
                    node.end_programs()
                    click.echo(f"  {system.name:<12}{figures or '-'}")


main()
