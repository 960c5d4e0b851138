"""A standalone agent and its tenants on a simulated machine, for tests and benchmarks."""

import contextlib
import json
import os
import re
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

from fairslice.core.tenants.edits import prepend_paths
from fairslice.sim import workload
from fairslice.sim.machine import Card, Machine
from hack.cluster.waiting import wait_until

FAIRSLICE = (sys.executable, "-m", "fairslice")
WORKLOAD = (sys.executable, "-I", workload.__file__)


class Program(subprocess.Popen[str]):
    """A child that speaks lines of JSON."""

    def __init__(self, command: Sequence[str], environment: Mapping[str, str]) -> None:
        super().__init__(command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    def hear(self) -> Any:
        assert self.stdout
        if not (line := self.stdout.readline()):
            raise EOFError(f"{self.args!r} ended with status {self.wait()}")
        return json.loads(line)

    def tell(self, line: str = "") -> None:
        assert self.stdin
        print(line, file=self.stdin, flush=True)

    def end(self) -> None:
        self.kill()
        with contextlib.suppress(BrokenPipeError):  # it had ended before it read its last line
            self.__exit__(None, None, None)


def _inherited() -> dict[str, str]:
    """The caller's choice of GPUs is among real ones."""
    return {name: value for name, value in os.environ.items() if name != "CUDA_VISIBLE_DEVICES"}


class Node:
    def __init__(self, folder: Path, cards: Sequence[Card], **settings: object) -> None:
        self.machine = Machine.create(folder / "driver", cards)
        self.state_dir, self.log_path = folder / "state", folder / "agent.log"
        self.agent: subprocess.Popen[bytes] | None = None
        self.agent_command, self.agent_options = list(FAIRSLICE), ["--standalone"]
        self.agent_environment = dict(os.environ)
        self._config_path = folder / "config.yaml"
        self.configure(**settings)
        self._programs: list[Program] = []
        self.port = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.end_programs()
        self.stop_agent()

    def configure(self, **settings: object) -> None:
        """For the next start of the agent."""
        self._config_path.write_text(
            json.dumps({"version": 1, "driverRoot": str(self.machine.root)} | settings)
        )

    def start_agent(self) -> None:
        agent = self.spawn_agent()
        wait_until("the agent is ready", lambda: agent.poll() is not None or self.get("/readyz"))
        if agent.returncode is not None:
            raise RuntimeError(f"the agent ended:\n{self.log_path.read_text()}")

    def spawn_agent(self) -> subprocess.Popen[bytes]:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        options = [f"--config={self._config_path}", f"--metrics-address=127.0.0.1:{self.port}"]
        with self.log_path.open("a") as log:
            command = [
                *self.agent_command,
                "agent",
                f"--state-dir={self.state_dir}",
                *options,
                *self.agent_options,
            ]
            self.agent = subprocess.Popen(command, stderr=log, env=self.agent_environment)
        return self.agent

    def stop_agent(self) -> None:
        if self.agent:
            self.agent.terminate()
            self.agent.wait(30)

    def children(self) -> dict[str, int]:
        """The PIDs of the agent's children, by the last part of the name of the module that each runs."""
        assert self.agent
        found = {}
        for pid in Path(f"/proc/{self.agent.pid}/task/{self.agent.pid}/children").read_text().split():
            with contextlib.suppress(OSError):  # it has just ended
                if module := re.search(
                    r"\0fairslice[.\w]*\.(\w+)\0", Path(f"/proc/{pid}/cmdline").read_text()
                ):
                    found[module[1]] = int(pid)
        return found

    def arbiter_pid(self) -> int | None:
        return self.children().get("arbiter")

    def get(self, path: str) -> str | None:
        """None unless the agent answers 200."""
        try:
            direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            with direct.open(f"http://127.0.0.1:{self.port}{path}", timeout=30) as response:
                return str(response.read().decode())
        except OSError:
            return None

    def samples(self, name: str, **labels: str) -> list[Sample]:
        families = text_string_to_metric_families(self.get("/metrics") or "")
        samples = [sample for family in families for sample in family.samples]
        return [
            each
            for each in samples
            if each.name == f"fairslice_{name}" and labels.items() <= each.labels.items()
        ]

    def metric(self, name: str, **labels: str) -> float | None:
        values = [sample.value for sample in self.samples(name, **labels)]
        return sum(values) if values else None

    def run_command(self, flags: str, *command: str) -> list[str]:
        return [*FAIRSLICE, "run", f"--state-dir={self.state_dir}", *flags.split(), "--", *command]

    def tenant(self, flags: str, *command: str, **environment: str) -> Program:
        return self._start(self.run_command(flags, *command), _inherited() | environment)

    def bare(self, *command: str, **environment: str) -> Program:
        """A program on the same GPUs that fairslice knows nothing of."""
        return self._start(command, prepend_paths(_inherited() | environment, self.machine.environment()))

    def end_programs(self) -> None:
        while self._programs:
            self._programs.pop().end()

    def measure(self, seconds: float, groups: Sequence[Sequence[int]], gpu: int = 0) -> list[float]:
        """The part of the coming time in which the card runs the kernels of each group of PIDs."""
        first = self.machine.snapshot(gpu)
        time.sleep(seconds)
        last = self.machine.snapshot(gpu)
        return [
            sum(last.process(pid).busy_ns - first.process(pid).busy_ns for pid in pids)
            / (last.now_ns - first.now_ns)
            for pids in groups
        ]

    def _start(self, command: Sequence[str], environment: Mapping[str, str]) -> Program:
        self._programs = [each for each in self._programs if not (each.stdin and each.stdin.closed)]
        self._programs.append(Program(command, environment))
        return self._programs[-1]
