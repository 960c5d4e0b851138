"""Notebooks that borrow memory on one simulated GPU of 80 GiB, in real time: `python -m hack.bench.loans`.

The agent has its default settings, but for `elastic.gpus` and `elastic.hostMemory`.
"""

import math
import random
import statistics
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import click

from fairslice.core.units import GIB, MIB
from fairslice.node.config import ElasticConfig
from fairslice.sim.machine import Card
from hack.bench import outside
from hack.bench.cases import call_costs
from hack.bench.systems import Bare, Bench, Fairslice
from hack.harness.notebook import NOTEBOOK
from hack.harness.standalone import Node, Program

BORROWER, OWNER = "--memory=4Gi --memory-limit=16Gi", "--memory=16Gi"
FILL_MIB = 16 * 1024 - 512  # with its context, and tinygrad's own
WORK_S = 30.0
PLACES = 4
SAMPLE_S = 0.1


class Wake(NamedTuple):
    seconds: float
    circumstance: str


def ask(program: Program, expression: str) -> Any:
    program.tell(expression)
    return program.hear()


class Run:
    def __init__(self, node: Node, seconds: float) -> None:
        self.node, self.until_s = node, time.monotonic() + seconds
        self.wakes: list[Wake] = []
        self.counts = Counter[str]()
        self._worked_s: dict[int, float] = {}  # by PID: until when
        self._lock = threading.Lock()  # a machine takes one caller at a time

    def start(self, flags: str, number: int, is_tinygrad: bool = False) -> Program:
        framework = outside.tinygrad() if is_tinygrad else None
        command = framework.command("notebook") if framework else NOTEBOOK
        with self._lock:
            return self.node.tenant(
                f"{flags} --name=n{number}", *command, **framework.environment() if framework else {}
            )

    def fill(self, program: Program) -> None:
        """As a user would, it runs the cell again after an error."""
        while not ask(program, f"gpu.take({FILL_MIB})"):
            self.counts["refused allocations"] += 1
            ask(program, "gpu.drop()")
            time.sleep(1)

    def notebook(self, program: Program, seed: int, idle_part: float) -> bool:
        """Whether it finished with its bytes whole."""
        chance, idle_s = random.Random(seed), WORK_S * idle_part / (1 - idle_part)
        time.sleep(chance.uniform(0, idle_s))
        self._worked_s[program.pid] = math.inf
        self.fill(program)
        while True:
            ask(
                program,
                f"gpu.work({min(chance.expovariate(1 / WORK_S), max(self.until_s - time.monotonic(), 0))})",
            )
            self._worked_s[program.pid] = time.monotonic()
            if time.monotonic() + (rest_s := chance.expovariate(1 / idle_s)) >= self.until_s:
                break
            time.sleep(rest_s)
            self._begin_cell(program)
        time.sleep(max(self.until_s - time.monotonic(), 0))
        return bool(ask(program, "gpu.intact()") is True)

    def _begin_cell(self, program: Program) -> None:
        with self._lock:
            process = self.node.machine.snapshot().process(program.pid)
        began_s, ends_s = (
            time.monotonic(),
            [s for pid, s in list(self._worked_s.items()) if pid != program.pid],
        )
        if ends_s.count(math.inf) >= PLACES:
            circumstance = "with four others at work"
        elif sum(each > began_s - ElasticConfig().idle_seconds for each in ends_s) >= PLACES:
            circumstance = "with some borrower at rest, but none yet idle"
        else:
            circumstance = "with room, or some borrower idle"
        self._worked_s[program.pid] = math.inf
        if isinstance(ask(program, "gpu.work(0)"), str):
            self.counts["wakes that timed out"] += 1
        if process.host_bytes or process.is_copying:
            self.wakes.append(Wake(time.monotonic() - began_s, circumstance))
        else:
            self.counts["cells that needed no wake"] += 1

    def finish(self, programs: Sequence[Program], life: Callable[[Program, int], bool]) -> None:
        def live(program: Program, number: int) -> bool:
            try:
                return life(program, number)
            finally:
                program.kill()  # or the last would wait for turns

        with ThreadPoolExecutor(len(programs)) as threads:
            lives = [threads.submit(live, program, number) for number, program in enumerate(programs)]
        finished = sum(not each.exception() and each.result() for each in lives)
        failed = self.node.machine.snapshot().failed_restores
        click.echo(
            f"  finished {finished}, lost {len(programs) - finished}, failed restores {failed}; "
            f"{dict(self.counts)}"
        )


def notebooks(node: Node, seconds: float, idle_part: float, seed: int) -> None:
    owners = [node.tenant(OWNER, *NOTEBOOK) for _ in range(12)]
    click.echo(f"  with no loans, {sum(map(_fills, owners))} of 12 start")
    node.end_programs()
    run = Run(node, seconds)
    programs = [run.start(BORROWER, number, is_tinygrad=number == 0) for number in range(12)]
    for program in programs:
        ask(program, "gpu.work(0)")
    run.until_s = time.monotonic() + seconds
    run.finish(programs, lambda program, number: run.notebook(program, 100 * seed + number, idle_part))
    for name in (*sorted({each.circumstance for each in run.wakes}), ""):
        waits_s = [each.seconds for each in run.wakes if name in each.circumstance] or [math.nan]
        click.echo(
            f"  {len(waits_s)} wakes {name or 'in all'}: median {statistics.median(waits_s):.1f} s, worst "
            f"{max(waits_s):.1f} s"
        )


def _fills(program: Program) -> bool:
    try:
        return bool(ask(program, f"gpu.take({FILL_MIB})"))
    except (EOFError, BrokenPipeError):
        return False


def never_resting(node: Node, seconds: float) -> None:
    run = Run(node, seconds)
    programs = [run.start(BORROWER, number) for number in range(6)]
    resident, samples, full = Counter[int](), 0, threading.Barrier(PLACES + 1)

    def life(program: Program, number: int) -> bool:
        if number >= PLACES:
            time.sleep(20)
        run.fill(program)
        if number < PLACES:
            full.wait()
        ask(program, f"gpu.work({run.until_s - time.monotonic()})")
        return bool(ask(program, "gpu.intact()") is True)

    def watch() -> None:
        """From when all six are full, by the ledger."""
        nonlocal samples
        full.wait()
        while time.monotonic() < run.until_s:
            time.sleep(SAMPLE_S)
            processes = [each for each in node.machine.snapshot().processes if each.alive]
            if sum(max(each.memory_bytes, each.host_bytes) >= FILL_MIB * MIB for each in processes) == 6:
                samples += 1
                resident.update(
                    p.pid for p in processes if p.memory_bytes >= FILL_MIB * MIB and not p.is_copying
                )

    (watcher := threading.Thread(target=watch)).start()
    run.finish(programs, life)
    watcher.join()
    parts = [resident[program.pid] / max(samples, 1) for program in programs]
    click.echo(
        f"  over {samples * SAMPLE_S:.0f} s, resident and not swapping: {sum(parts) / PLACES:.1%} of each "
        f"place's time; each borrower {min(parts):.0%} to {max(parts):.0%} of the time"
    )


def newcomers(node: Node) -> None:
    borrowers = [node.tenant(BORROWER, *NOTEBOOK) for _ in range(PLACES)]
    for program in borrowers:
        ask(program, f"gpu.take({FILL_MIB})")
        program.tell("gpu.work(3600)")
    owner = node.tenant("--memory=32Gi --name=owner", *NOTEBOOK)
    ask(owner, "0")
    began_s = time.monotonic()
    got = ask(owner, "gpu.take(31 * 1024)")
    click.echo(
        f"  a new guarantee of 32Gi beside four busy borrowers: {got}, in {time.monotonic() - began_s:.1f} s"
    )
    node.end_programs()
    owner, times_s = node.tenant("--memory=1Gi --name=grown", *NOTEBOOK), []
    for size_gib in range(2, 12):
        ask(owner, "0")
        began_s = time.monotonic()
        resize = node.bare(
            sys.executable,
            "-m",
            "fairslice",
            "resize",
            f"--state-dir={node.state_dir}",
            "grown",
            f"{size_gib}Gi",
        )
        while not ask(owner, "gpu.take(1024)"):
            time.sleep(0.02)
        times_s.append(time.monotonic() - began_s)
        resize.wait()
    click.echo(
        f"  from the start of `fairslice resize` until the growth is used: at most {max(times_s):.1f} s"
    )


def launches(node: Node, folder: Path) -> None:
    """Over a driver that does nothing."""
    bench = Bench(node, folder, seconds=0)
    systems = Bare(), Fairslice(node), Fairslice(node, "with a limit", "--memory-limit=8Gi")
    fastest_ns = dict[str, float]()
    for system in systems * 12:
        launch_ns = call_costs(bench, system)["launch_ns"]
        fastest_ns[system.name] = min(launch_ns, fastest_ns.get(system.name, math.inf))
        node.end_programs()
    click.echo(f"  the fastest launch, in ns: {fastest_ns}")


@click.command()
@click.argument("case", type=click.Choice(["notebooks", "never-resting", "newcomers", "launches"]))
@click.option("--seconds", default=1200.0, show_default=True)
@click.option(
    "--idle", default=0.9, show_default=True, help="The part of the time in which a notebook rests."
)
@click.option("--copy-speed", default=1.0, show_default=True, help="As a part of the simulated GPU's own.")
@click.option("--seed", default=1, show_default=True)
def main(case: str, seconds: float, idle: float, copy_speed: float, seed: int) -> None:
    click.echo(f"On the SIMULATED GPU, in real time: {case}, idle {idle}, copy speed {copy_speed}")
    elastic = {"gpus": "all", "hostMemory": "256Gi"}
    with (
        tempfile.TemporaryDirectory() as folder,
        Node(Path(folder), [Card(80 * GIB)], elastic=elastic) as node,
    ):
        speeds = {"out_bytes_per_us": 4600, "in_bytes_per_us": 7000}
        node.machine.set_checkpoint_costs(
            **{key: math.ceil(each * copy_speed) for key, each in speeds.items()}
        )
        node.start_agent()
        if case == "notebooks":
            notebooks(node, seconds, idle, seed)
        elif case == "never-resting":
            never_resting(node, seconds)
        elif case == "newcomers":
            newcomers(node)
        else:
            launches(node, Path(folder))
        click.echo(f"  failed recalls: {node.log_path.read_text().count('GPURecallFailed')}")


if __name__ == "__main__":
    main()
