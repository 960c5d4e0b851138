"""How the programs on outside frameworks, in `programs/`, are started and timed."""

import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path

from hack.cluster.tools import CACHE, CHECKOUT
from hack.harness.standalone import Program


@dataclass(frozen=True)
class Framework:
    name: str
    python: Path
    settings: Mapping[str, str] = field(default_factory=dict)

    def command(self, task: str) -> list[str]:
        return [str(self.python), "-m", f"hack.bench.programs.with_{self.name}", *task.split()]

    def environment(self) -> dict[str, str]:
        return {"PYTHONPATH": str(CHECKOUT), **self.settings}


class NotInstalledError(Exception):
    """Its message says what to run."""


def tinygrad(*, graphs: bool = True) -> Framework:
    _installed("tinygrad")
    nvrtc = next(file for file in _installed("nvidia-cuda-nvrtc") if file.name.startswith("libnvrtc.so"))
    settings = {
        "DEV": "CUDA",
        "JIT": "1" if graphs else "2",
        "PARALLEL": "0",  # or it starts a compiler process for each core
        "NVRTC_PATH": str(nvrtc.locate()),
        "CACHEDB": str(CACHE / "tinygrad/kernels.db"),
    }
    return Framework("tinygrad", Path(sys.executable), settings)


def numba() -> Framework:
    _installed("numba-cuda")
    return Framework("numba", Path(sys.executable))


def pycuda() -> Framework:
    folder = CACHE / "tools/pycuda"
    if not (folder / ".contents").exists():
        raise NotInstalledError("PyCUDA is not installed: run hack/install-pycuda")
    return Framework("pycuda", folder / "bin/python")


def _installed(package: str) -> list[metadata.PackagePath]:
    try:
        return metadata.files(package) or []
    except metadata.PackageNotFoundError:
        raise NotInstalledError(f"{package} is not installed: run make .venv/extra-frameworks") from None


def steps_ns(programs: Sequence[Program], seconds: float) -> list[list[int]]:
    """The length of each step that these programs take in the coming time. They must have warmed up."""
    _ask(programs)
    time.sleep(seconds)
    return _ask(programs)


def per_second(lengths_ns: Sequence[int]) -> float:
    return 1e9 * len(lengths_ns) / sum(lengths_ns)


def _ask(programs: Sequence[Program]) -> list[list[int]]:
    for program in programs:
        program.tell()
    return [program.hear() for program in programs]
