"""Probes that time a program. A program sets itself up, and returns a function that does one unit of its work
and waits for the GPU to finish it."""

import pkgutil
import statistics
import time
from collections.abc import Callable, Mapping

from fairslice.doctor.gpu.probe import Steps

Unit = Callable[[], object]
Program = Callable[[], Unit]

REQUEST_GAP_S = 0.02
WARM_UP_S = 0.5


def repeat(program: str, seconds: float, rounds: int) -> Steps:
    """The seconds to the end of the first unit; then, at each step, the units a second of each round."""
    began_s = time.monotonic()
    unit = pkgutil.resolve_name(program)()
    unit()
    start_s = time.monotonic() - began_s
    unit()
    yield start_s
    while True:
        yield [rate(_run(unit, seconds / rounds)) for _ in range(rounds)]


def count(program: str, seconds: float) -> Steps:
    """Says when it is ready; then, at each step, the units that it did and the seconds that they took."""
    unit = pkgutil.resolve_name(program)()
    _run(unit, WARM_UP_S)
    yield None
    while True:
        yield _run(unit, seconds)


def rate(run: Mapping[str, float]) -> float:
    return run["units"] / run["seconds"]


def _run(unit: Unit, seconds: float) -> dict[str, float]:
    began_s, units = time.monotonic(), 0
    while not units or time.monotonic() - began_s < seconds:
        unit()
        units += 1
    return {"units": units, "seconds": time.monotonic() - began_s}


def serve(program: str, seconds: float) -> Steps:
    """Says when it is ready; then, at each step, the latencies of requests that come one at a time."""
    unit = pkgutil.resolve_name(program)()
    for _ in range(3):
        unit()
    yield None
    while True:
        until_s, latencies_ms = time.monotonic() + seconds, list[float]()
        while not latencies_ms or time.monotonic() < until_s:
            time.sleep(REQUEST_GAP_S)
            began_s = time.monotonic()
            unit()
            latencies_ms.append(1000 * (time.monotonic() - began_s))
        yield {
            "requests": len(latencies_ms),
            "median_ms": statistics.median(latencies_ms),
            "worst_ms": max(latencies_ms),
        }
