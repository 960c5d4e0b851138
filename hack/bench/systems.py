"""The ways of running a tenant that are compared."""

import itertools
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import hatch_build
from fairslice.core.units import GIB
from fairslice.sim.machine import Card
from hack.harness.standalone import Node, Program

QUOTA_MIB = 3072
GPUS = 8
CARDS = [Card(16 * GIB)] * 2 + [Card(80 * GIB)] * (GPUS - 2)


@dataclass(frozen=True)
class Claim:
    share: float
    limit: float = 1
    latency_sensitive: bool = False
    gpus: str = "0"
    memory_mib: int = QUOTA_MIB
    name: str = ""


class System(Protocol):
    @property
    def name(self) -> str: ...

    def environment(self, claim: Claim) -> dict[str, str]:
        """Admits a tenant. Every process with this environment belongs to it."""


@dataclass
class Bare:
    name: str = "bare"

    def environment(self, claim: Claim) -> dict[str, str]:
        return {}


@dataclass
class Fairslice:
    node: Node
    name: str = "fairslice"
    flags: str = ""  # of `fairslice run`

    def environment(self, claim: Claim) -> dict[str, str]:
        flags = f"--memory {claim.memory_mib}Mi --time-share {claim.share} --time-limit {claim.limit}"
        flags += f" --gpu {claim.gpus} {self.flags}" + " --latency-sensitive" * claim.latency_sensitive
        flags += f" --name {claim.name}" if claim.name else ""
        holder = self.node.tenant(flags, "sh", "-c", 'echo "\\"$LD_PRELOAD\\""; exec cat')
        return {"LD_PRELOAD": holder.hear()}


class Peer:
    """Any other interposer. Its settings may use {share_percent}, {limit_percent}, {memory_mib}, {tenant}."""

    def __init__(self, library: Path, settings: Mapping[str, str]) -> None:
        self.name = library.name
        self._library, self._settings = library.resolve(), settings
        self._serials = itertools.count()

    def environment(self, claim: Claim) -> dict[str, str]:
        facts = {
            "share_percent": round(claim.share * 100),
            "limit_percent": round(claim.limit * 100),
            "memory_mib": claim.memory_mib,
            "tenant": next(self._serials),
        }
        settings = {name: value.format(**facts) for name, value in self._settings.items()}
        return settings | {"LD_PRELOAD": str(self._library)}


class Bench:
    """A node, and the benchmark's own programs built for it."""

    def __init__(self, node: Node, folder: Path, seconds: float) -> None:
        self.node, self.seconds = node, seconds
        self.load = build_load(node, folder)
        self.patterns = folder / "patterns"
        _build("patterns.c", self.patterns, str(node.machine.library_dir / "libcuda.so.1"), "-lpthread")
        self.calls, self.null_driver = folder / "calls", folder / "libcuda.so.1"
        _build("calls.c", self.calls, str(node.machine.library_dir / "libcuda.so.1"))
        _build(
            "null_driver.c",
            self.null_driver,
            "-shared",
            "-fPIC",
            "-fvisibility=default",
            "-Wno-unused-parameter",
            "-Wl,-soname,libcuda.so.1",
        )
        self._seeds = itertools.count()

    def start(self, system: System, claim: Claim, shape: str, processes: int = 1) -> list[Program]:
        environment = system.environment(claim)
        return [self.run_load(environment, claim.gpus, shape) for _ in range(processes)]

    def run_load(self, environment: Mapping[str, str], gpus: str, shape: str) -> Program:
        visible = ",".join(self.node.machine.uuids[int(gpu)] for gpu in gpus.split(","))
        command = [str(self.load), *shape.split(), f"seed={next(self._seeds)}"]
        program = self.node.bare(*command, **environment, CUDA_VISIBLE_DEVICES=visible)
        program.hear()
        return program


def build_load(node: Node, folder: Path) -> Path:
    _build("load.c", folder / "load", str(node.machine.library_dir / "libcuda.so.1"), "-lm")
    return folder / "load"


def _build(source: str, output: Path, *flags: str) -> None:
    command = [*hatch_build.compiler(), "-O2", "-D_GNU_SOURCE", *hatch_build.nvidia_includes()]
    subprocess.run([*command, Path(__file__).with_name(source), *flags, "-o", output], check=True)
