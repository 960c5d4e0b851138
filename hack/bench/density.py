"""What a full node costs: the real agent in its Kubernetes mode, on 16 simulated cards of 288 GiB."""

import itertools
import os
import statistics
import tempfile
import threading
import time
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import click

from fairslice.core.allocation.slices import gpu_of
from fairslice.core.units import GIB, MIB, SECOND
from fairslice.sim.machine import Card
from hack.bench.systems import build_load
from hack.cluster.waiting import wait_until
from hack.harness.kubernetes_node import KubernetesNode, owner_of
from hack.harness.standalone import Program

CARDS = [Card(288 * GIB)] * 16
RESIDENT_SLICES, JOB_SLICES = 64, 8
JOBS_AT_ONCE = 10
SCRAPE_INTERVAL_S = 15
SETTLING_S, IDLE_S = 30, 60


class Density:
    def __init__(self, node: KubernetesNode, load: Path) -> None:
        self._node, self._load = node, str(load)
        self._times_ms: dict[str, list[float]] = defaultdict(list)
        self._series = 0
        self.resident_mib = 0.0  # at the last report
        self.all_times_ms: dict[str, list[float]] = defaultdict(list)  # of every report

    def start_pod(self, name: str, slice_count: int, shape: str, processes: int = 1) -> list[Program]:
        node = self._node
        uid = node.create_pod(name, slice_count)
        with self._timed("GetPreferredAllocation"):
            ids = node.background.run(node.kubelet.prefer(slice_count))
        with self._timed("Allocate"):
            folder = node.background.run(node.kubelet.allocate(owner_of(name), ids, uid))
        programs = [node.container(folder, gpu_of(ids[0]), self._load, shape) for _ in range(processes)]
        for program in programs:
            program.hear()
        return programs

    def run_jobs(self, numbers: range, per_second: float) -> None:
        running: deque[tuple[str, Program]] = deque()
        began_s = time.monotonic()
        for done, name in enumerate(f"job-{number}" for number in numbers):
            time.sleep(max(0, began_s + done / per_second - time.monotonic()))
            running.append((name, self.start_pod(name, JOB_SLICES, "gap_us=50000")[0]))
            while len(running) > (JOBS_AT_ONCE if done + 1 < len(numbers) else 0):
                name, program = running.popleft()
                program.end()
                self._node.delete_pod(name)

    @contextmanager
    def being_scraped(self) -> Iterator[None]:
        """From another thread, so that a scrape can delay an Allocate."""

        def keep_scraping() -> None:
            while not over.wait(SCRAPE_INTERVAL_S):
                self.scrape()

        over = threading.Event()
        with ThreadPoolExecutor() as pool:
            scraping = pool.submit(keep_scraping)
            try:
                yield
            finally:
                over.set()
            scraping.result()

    def scrape(self) -> None:
        with self._timed("scrape"):
            text = self._node.get("/metrics")
        assert text, "the agent did not answer"
        self._series = sum(not line.startswith("#") for line in text.splitlines())

    def report(self, title: str) -> None:
        click.echo(f"\n{title}")
        echo_times(self._times_ms)
        for what, times_ms in self._times_ms.items():
            self.all_times_ms[what] += times_ms
        self._times_ms.clear()
        sizes_mib = {name: _resident_bytes(pid) / MIB for name, pid in self._processes().items()}
        parts = "   ".join(f"{name} {size_mib:.1f}" for name, size_mib in sizes_mib.items())
        self.resident_mib = sum(sizes_mib.values())
        click.echo(f"  {'resident':<24}{self.resident_mib:.1f} MiB   {parts}\n  {'series':<24}{self._series}")

    def report_idle(self) -> None:
        time.sleep(SETTLING_S)
        with self.reporting_load("idle, unscraped"):
            time.sleep(IDLE_S)

    @contextmanager
    def reporting_load(self, title: str) -> Iterator[None]:
        began_ns, before_ns = time.monotonic_ns(), {pid: _cpu_ns(pid) for pid in self._processes().values()}
        yield
        span_ns = time.monotonic_ns() - began_ns
        used = {name: (_cpu_ns(pid) - before_ns[pid]) / span_ns for name, pid in self._processes().items()}
        parts = "   ".join(f"{name} {part:.2%}" for name, part in used.items())
        click.echo(f"  {title:<24}{sum(used.values()):.2%} of a core for {span_ns / SECOND:.0f} s   {parts}")

    def _processes(self) -> dict[str, int]:
        assert self._node.agent
        return {"agent": self._node.agent.pid} | self._node.children()

    @contextmanager
    def _timed(self, what: str) -> Iterator[None]:
        began_s = time.perf_counter()
        yield
        self._times_ms[what].append(1000 * (time.perf_counter() - began_s))


def echo_times(by_call: Mapping[str, list[float]]) -> None:
    for what, times_ms in by_call.items():
        p99_ms = sorted(times_ms)[int(0.99 * len(times_ms))]
        click.echo(
            f"  {what:<24}median {statistics.median(times_ms):.1f} ms   p99 {p99_ms:.1f} ms   "
            f"slowest {max(times_ms):.1f} ms   of {len(times_ms)}"
        )


def _resident_bytes(pid: int) -> int:
    return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def _cpu_ns(pid: int) -> int:
    return time.clock_gettime_ns((~pid << 3) | 2)  # the clock that clock_getcpuclockid gives


def churn(density: Density, jobs: int, per_second: float) -> None:
    """Reports on each tenth of the jobs, and then on all."""
    density.all_times_ms.clear()
    resident_mib = {}
    with density.reporting_load("load"):
        for first, last in itertools.pairwise(sorted({jobs * tenth // 10 for tenth in range(11)})):
            with density.being_scraped():
                density.run_jobs(range(first, last), per_second)
            density.report(f"Jobs {first + 1} to {last}")
            resident_mib[last] = density.resident_mib
        click.echo(f"\nAll {jobs} jobs")
        echo_times(density.all_times_ms)
        sizes = "   ".join(f"{done}: {size_mib:.1f}" for done, size_mib in resident_mib.items())
        click.echo(f"  {'resident MiB, by jobs':<24}{sizes}")


@click.command()
@click.option("--tenants", type=click.IntRange(1, 256), default=250, show_default=True, help="That stay.")
@click.option(
    "--processes", type=click.IntRange(1, 16), default=1, show_default=True, help="In each of them."
)
@click.option(
    "--jobs", type=click.IntRange(0), default=10_000, show_default=True, help="Short-lived tenants."
)
@click.option("--per-second", type=click.FloatRange(0.1), default=20, show_default=True, help="Their rate.")
def main(tenants: int, processes: int, jobs: int, per_second: float) -> None:
    """Fill a node with idle tenants, then put short jobs through it."""
    click.echo(f"On SIMULATED GPUs, with {os.cpu_count()} cores at load {os.getloadavg()[0]:.1f}.")
    with tempfile.TemporaryDirectory() as folder, KubernetesNode(Path(folder), CARDS) as node:
        node.start_agent()
        density = Density(node, build_load(node, Path(folder)))

        def at_rest(title: str) -> None:
            wait_until("only those that stay are left", lambda: node.metric("agent_tenants") == tenants, 600)
            for _ in range(20):
                density.scrape()
            density.report(title)
            density.report_idle()

        for number in range(tenants):
            density.start_pod(f"resident-{number}", RESIDENT_SLICES, "per_second=1", processes)
        at_rest(f"{tenants} tenants with {tenants * processes} processes")
        if jobs:
            churn(density, jobs, per_second)
            at_rest("Afterwards")


if __name__ == "__main__":
    main()
