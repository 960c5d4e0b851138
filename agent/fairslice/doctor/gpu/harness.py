"""One card, an agent of the doctor's own, and the probes that run with and without it."""

import json
import math
import os
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Self

from fairslice.core.errors import InputError
from fairslice.core.tenants.edits import prepend_paths
from fairslice.core.units import GIB, format_bytes
from fairslice.doctor.gpu.probe import Probe, Steps
from fairslice.gpu.driver_files import NVML_LIBRARY
from fairslice.gpu.survey import Survey
from fairslice.service.sockets import AGENT_SOCKET
from fairslice.sim.machine import Card, Machine

FAIRSLICE = (sys.executable, "-P", "-m", "fairslice")
QUOTA_BYTES = 3 * GIB
# More than any check takes at once, so that no tenant has the whole card and goes uninterposed.
NEEDED_BYTES = QUOTA_BYTES + GIB // 2
AGENT_TIMEOUT_S = 60
AGENT_LOG = "agent.log"


class Harness:
    def __init__(self, folder: Path, index: int, simulated: bool, measurement_s: float) -> None:
        self.simulated, self.measurement_s = simulated, measurement_s
        self._folder = folder
        self._log_lines_read = 0
        self._probes: list[Probe] = []
        self._agent: subprocess.Popen[bytes] | None = None
        self._config: dict[str, object] = {
            "version": 1,
            "gpus": {"include": [index]},
            "elastic": {"gpus": [index]},
        }
        self._environment = dict(os.environ)
        self.nvml_library = None
        if simulated:
            machine = Machine.create(folder / "simgpu", [Card(16 * GIB)])
            self._config["driverRoot"] = str(machine.root)
            self._environment = prepend_paths(os.environ, machine.environment())
            self.nvml_library = machine.library_dir / NVML_LIBRARY
        self.survey = Survey(self.nvml_library, index)
        self._environment["CUDA_VISIBLE_DEVICES"] = self.survey.card.uuid
        if (free_bytes := self.survey.free_bytes()) < NEEDED_BYTES:
            raise InputError(
                f"GPU {index} has {format_bytes(free_bytes)} free and the checks need "
                f"{format_bytes(NEEDED_BYTES)}: stop its programs, or choose another with --index"
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.end_probes()
        self._stop_agent()

    def seconds_left(self) -> float:
        return math.inf

    def bare(self, steps: Callable[..., Steps], *values: Any, prefix: Sequence[str] = ()) -> Probe:
        """A probe on the driver alone."""
        return self._start(prefix, {}, steps, values)

    def tenant(
        self,
        steps: Callable[..., Steps],
        *values: Any,
        quota_bytes: int = QUOTA_BYTES,
        flags: str = "",
        environment: Mapping[str, str] | None = None,
    ) -> Probe:
        """A probe under `fairslice run` with these flags."""
        if not self._agent:
            self._start_agent()
        run = [*FAIRSLICE, "run", f"--state-dir={self._folder / 'state'}", f"--memory={quota_bytes}"]
        return self._start([*run, *flags.split(), "--"], environment or {}, steps, values)

    def end_probes(self) -> None:
        while self._probes:
            self._probes.pop().end()

    def new_log_lines(self) -> list[str]:
        """The whole lines that the agent and its children have written since the last call."""
        if not self._agent:
            return []
        *lines, _ = (self._folder / AGENT_LOG).read_text(errors="replace").split("\n")
        read, self._log_lines_read = self._log_lines_read, len(lines)
        return lines[read:]

    def _start(
        self, prefix: Sequence[str], variables: Mapping[str, str], steps: Callable[..., Steps], values: Any
    ) -> Probe:
        self._probes.append(Probe(prefix, {**self._environment, **variables}, steps, *values))
        return self._probes[-1]

    def _start_agent(self) -> None:
        config, log, state = (self._folder / name for name in ("config.yaml", AGENT_LOG, "state"))
        config.write_text(json.dumps(self._config))
        options = [f"--config={config}", f"--state-dir={state}", "--metrics-address=127.0.0.1:0"]
        with log.open("w") as errors:
            self._agent = subprocess.Popen([*FAIRSLICE, "agent", "--standalone", *options], stderr=errors)
        # Admitting a tenant is the one thing that it is needed for, so that is the test of readiness.
        trial = [*FAIRSLICE, "run", f"--state-dir={state}", "--memory=256Mi", "--", "true"]
        deadline_s = time.monotonic() + AGENT_TIMEOUT_S
        admit = partial(subprocess.run, trial, env=self._environment, capture_output=True)
        while not (state / AGENT_SOCKET).exists() or admit().returncode:
            if self._agent.poll() is not None or time.monotonic() > deadline_s:
                last_words = " ".join(log.read_text().splitlines()[-1:])
                raise InputError(f"the doctor's agent did not start in {state} (set by TMPDIR): {last_words}")
            time.sleep(0.05)

    def _stop_agent(self) -> None:
        if self._agent:
            self._agent.terminate()
            try:
                self._agent.wait(AGENT_TIMEOUT_S)
            except subprocess.TimeoutExpired:
                self._agent.kill()
