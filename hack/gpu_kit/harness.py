"""The doctor's rig, with a deadline, and with probes that keep logs and import frameworks side by side."""

import importlib
import os
import pkgutil
import re
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from http.client import HTTPConnection
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from prometheus_client.parser import text_string_to_metric_families

from fairslice.core.errors import InputError
from fairslice.doctor.gpu.harness import AGENT_LOG, QUOTA_BYTES, Harness
from fairslice.doctor.gpu.probe import Probe, Steps, step_together
from fairslice.sim.machine import Card
from hack.gpu_kit import probe_log

BARE, TENANT = None, ""  # as the flags of `KitHarness.start`
BILL = "fairslice_container_gpu_seconds_total"
BILLING_S = 0.05  # for the last work to be seen to end


class UnavailableError(Exception):
    """A step cannot run on this machine. The message says why."""


@dataclass(frozen=True)
class Settings:
    index: int
    simulated: bool
    measurement_s: float
    may_hang: bool


class KitHarness(Harness):
    def __init__(self, folder: Path, settings: Settings, deadline_s: float) -> None:
        super().__init__(folder, settings.index, settings.simulated, settings.measurement_s)
        self._deadline_s = deadline_s
        if self.survey.card.model == Card.name and not settings.simulated:
            raise InputError("this machine's driver is the simulated one, and not a card's: add --simulate")

    def seconds_left(self) -> float:
        return self._deadline_s - time.monotonic()

    def gpu_seconds(self) -> dict[str, float]:
        """Each tenant's bill so far, by its name."""
        time.sleep(BILLING_S)
        port = re.findall(r"serving .* on port (\d+)", (self._folder / AGENT_LOG).read_text())[-1]
        with closing(HTTPConnection("127.0.0.1", int(port))) as agent:
            agent.request("GET", "/metrics")
            families = text_string_to_metric_families(agent.getresponse().read().decode())
        samples = (sample for family in families for sample in family.samples if sample.name == BILL)
        return {sample.labels["container"]: sample.value for sample in samples}

    def bare(self, steps: Callable[..., Steps], *values: Any, **options: Any) -> Probe:
        return super().bare(*self._logged(steps, values), **options)

    def tenant(self, steps: Callable[..., Steps], *values: Any, **options: Any) -> Probe:
        return super().tenant(*self._logged(steps, values), **options)

    def _logged(self, steps: Callable[..., Steps], values: Sequence[Any]) -> tuple[Any, ...]:
        return probe_log.probe, name_of(steps), values, str(self._folder), self._deadline_s

    def start(
        self,
        flags: str | None,
        steps: Callable[..., Steps],
        *values: Any,
        imports: Sequence[str] = (),
        variables: Mapping[str, str] | None = None,
        quota_bytes: int = QUOTA_BYTES,
    ) -> Probe:
        """A probe under `fairslice run` with these flags, or a bare one. Pass it to `load` before a step."""
        order = (name_of(steps), values, imports, variables or {})
        if flags is BARE:
            return self.bare(program, *order)
        return self.tenant(program, *order, quota_bytes=quota_bytes, flags=flags)


def load(*probes: Probe) -> None:
    """Importing a framework takes seconds, and does not use the GPU."""
    for reason in filter(None, step_together(probes)):
        raise UnavailableError(reason)


def name_of(function: Callable[..., object]) -> str:
    return f"{function.__module__}:{function.__name__}"


def program(steps: str, values: Sequence[Any], imports: Sequence[str], variables: Mapping[str, str]) -> Steps:
    # Each process compiles for itself, so that starts compare, and the user's caches stay as they are.
    caches = ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "CUPY_CACHE_DIR", "JAX_COMPILATION_CACHE_DIR")
    os.environ.update({name: tempfile.mkdtemp() for name in caches})
    os.environ.update(HF_HUB_OFFLINE="1", JAX_PLATFORMS="cuda", TORCHINDUCTOR_COMPILE_THREADS="1")
    os.environ.update(variables)
    for module in imports:
        importlib.import_module(module)
    if "torch" in imports and not sys.modules["torch"].version.cuda:
        yield f"PyTorch {sys.modules['torch'].__version__} is built without CUDA."
    elif "jax" in imports and not find_spec("jax_plugins"):
        yield "JAX is installed without its CUDA plugin."
    else:
        yield None
        yield from pkgutil.resolve_name(steps)(*values)
