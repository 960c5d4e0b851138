"""`fairslice demo`"""

import asyncio
import dataclasses
import logging
import signal
import tempfile
from collections.abc import Callable
from pathlib import Path

import click
from rich.console import Console
from rich.live import Live

from fairslice.cli import output_option
from fairslice.cli.terminal import as_json
from fairslice.core.tenants.edits import can_be_preloaded
from fairslice.sim.demo.story import Scene, Story
from fairslice.sim.demo.view import render

INTRODUCTION = """\
Three programs share one GPU, with kernels of 50 ms, 1 ms and 100 us.
The GPU is simulated. The agent, arbiter and interposer are the real ones.
"""


@click.command("demo")
@output_option
def command(output: str) -> None:
    """Watch GPU sharing on a simulated GPU. It needs no GPU, cluster or root, and takes half a minute."""
    logging.basicConfig(level=logging.ERROR)
    if output == "json":
        scenes: list[Scene] = []
        _play(lambda scene: scenes.append(scene) if scene.finished else None)
        click.echo(as_json({"gpu": "simulated", "scenes": list(map(dataclasses.asdict, scenes))}))
        return

    console = Console(highlight=False)
    plain = not console.is_terminal or not console.encoding.startswith("utf")
    console.print(INTRODUCTION)
    with Live(console=console, auto_refresh=False, transient=True) as live:

        def show(scene: Scene) -> None:
            live.update("" if scene.finished else render(scene, plain), refresh=True)
            if scene.finished:
                console.print(render(scene, plain))

        _play(show)


def _play(show: Callable[[Scene], None]) -> None:
    for ending in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(ending, lambda *_: signal.raise_signal(signal.SIGINT))  # to tidy up as for Ctrl-C
    parent = None if can_be_preloaded(Path(tempfile.gettempdir())) else "/tmp"
    with tempfile.TemporaryDirectory(prefix="fairslice-demo-", dir=parent) as folder:
        asyncio.run(Story(Path(folder), show).play())
