"""A policy on a mix, in real time: real processes on the simulated GPU, under the real agent, arbiter,
interposer and MPS daemon. Work is read from the simulated GPU's ledger."""

import http.client
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

from fairslice.core.errors import InputError, quoted
from fairslice.core.tenants.edits import prepend_paths
from fairslice.core.units import GIB, MS, SECOND
from fairslice.sim.gpu.model import Outcome
from fairslice.sim.gpu.scenario import Scenario, TenantPlan
from fairslice.sim.machine import Card, Machine
from fairslice.sim.sharing.figures import Policy, Run

MAX_TENANTS = 16  # the cards of one simulated machine
FAIRSLICE = (sys.executable, "-P", "-m", "fairslice")
PLAYER = (sys.executable, "-P", "-m", "fairslice.sim.sharing.player")
AGENT_TIMEOUT_S = 60
HEAD_START_NS = 100 * MS


def check(mix: Scenario) -> None:
    if len(mix.tenants) > MAX_TENANTS:
        raise InputError(f"--real-time runs up to {MAX_TENANTS} tenants: use fewer, or leave it out")
    for plan in mix.tenants:
        if plan.weight or mix.pools or plan.processes > 1:
            raise InputError(
                f"--real-time cannot give {quoted(plan.name)} a weight, a pool or several processes: "
                "remove them, or leave it out"
            )


def run(mix: Scenario, policy: Policy, arrivals_ns: Sequence[int]) -> Run:
    cards, end_ns = len(mix.tenants) if policy == "exclusive" else 1, round(mix.seconds * SECOND)
    script = {"seed": mix.seed, "end_ns": end_ns, "arrivals_ns": [at for at in arrivals_ns if at < end_ns]}
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        machine = Machine.create(folder / "simgpu", [Card(80 * GIB)] * cards)
        starts: list[tuple[list[str], dict[str, str]]]
        if policy in ("exclusive", "time-slicing"):
            bare = prepend_paths(os.environ, machine.environment())
            starts = [([], bare | {"CUDA_VISIBLE_DEVICES": str(n % cards)}) for n in range(len(mix.tenants))]
        else:
            settings = {"driverRoot": str(machine.root), "guests": mix.guests}
            stack.enter_context(_agent(folder, settings | ({} if policy == "turns" else {policy: "all"})))
            starts = [(_as_tenant(folder, plan), dict(os.environ)) for plan in mix.tenants]
        players = [stack.enter_context(_Player(*start)) for start in starts]
        for player, plan in zip(players, mix.tenants, strict=True):
            player.tell(script | {"plan": plan.model_dump(by_alias=True)})
        for player in players:
            player.hear()

        began_ns = time.monotonic_ns() + HEAD_START_NS
        for player in players:
            player.tell(began_ns)
        time.sleep(max(0, began_ns + end_ns - time.monotonic_ns()) / SECOND)
        ledgers = [machine.snapshot(gpu) for gpu in range(cards)]
        took_ns = time.monotonic_ns() - began_ns
        outcomes = {
            plan.name: Outcome(
                received=ledgers[n % cards].process(player.pid).busy_ns / took_ns,
                latencies_ns=player.hear()["latencies_ns"],
            )
            for n, (player, plan) in enumerate(zip(players, mix.tenants, strict=True))
        }
        return Run(outcomes, sum(ledger.busy_ns for ledger in ledgers) / cards / took_ns, cards)


class _Player(subprocess.Popen[str]):
    def __init__(self, prefix: Sequence[str], variables: Mapping[str, str]) -> None:
        pipe = subprocess.PIPE
        super().__init__([*prefix, *PLAYER], env=variables, stdin=pipe, stdout=pipe, text=True)

    def __exit__(self, *details: Any) -> None:
        self.kill()
        super().__exit__(*details)

    def tell(self, value: object) -> None:
        print(json.dumps(value), file=self.stdin, flush=True)

    def hear(self) -> Any:
        if not (self.stdout and (line := self.stdout.readline())):
            raise InputError(f"a tenant's process ended with status {self.wait()}, for the reason above")
        return json.loads(line)


def _as_tenant(folder: Path, plan: TenantPlan) -> list[str]:
    flags = [f"--time-share={plan.time_share:f}", f"--time-limit={plan.time_limit:f}"]
    flags += ["--latency-sensitive"] * plan.latency_sensitive
    return [*FAIRSLICE, "run", f"--state-dir={folder / 'state'}", "--gpu=0", "--memory=1Gi", *flags, "--"]


@contextmanager
def _agent(folder: Path, settings: Mapping[str, object]) -> Iterator[None]:
    config, log = folder / "config.yaml", folder / "agent.log"
    config.write_text(json.dumps({"version": 1, **settings}))
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    options = [f"--config={config}", f"--state-dir={folder / 'state'}", f"--metrics-address=127.0.0.1:{port}"]
    command = [*FAIRSLICE, "agent", "--standalone", *options]
    with log.open("w") as errors, subprocess.Popen(command, stderr=errors) as agent:
        try:
            deadline_s = time.monotonic() + AGENT_TIMEOUT_S
            while not _is_ready(port):
                if agent.poll() is not None or time.monotonic() > deadline_s:
                    last_words = " ".join(log.read_text().splitlines()[-1:])
                    raise InputError(f"an agent did not start in {folder} (set by TMPDIR): {last_words}")
                time.sleep(0.05)
            yield
        finally:
            agent.terminate()


def _is_ready(port: int) -> bool:
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=AGENT_TIMEOUT_S)) as connection:
        try:
            connection.request("GET", "/readyz")
            return connection.getresponse().status == http.HTTPStatus.OK
        except OSError:
            return False
