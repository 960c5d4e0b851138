"""The loop that every program here runs. It needs only the standard library."""

import json
import select
import sys
import time
from collections.abc import Callable


def repeat(step: Callable[[], object], warm_up: int = 1) -> None:
    """Takes steps until the input ends. Each step must wait for its work on the GPU.

    It prints a line of JSON once it has warmed up. It answers each line on its input with the lengths of the
    steps since its last line, in nanoseconds.
    """
    for _ in range(warm_up):
        step()
    lengths_ns: list[int] = []
    while True:
        print(json.dumps(lengths_ns), flush=True)
        lengths_ns, began_ns = [], time.monotonic_ns()
        while not (lengths_ns and select.select([sys.stdin], [], [], 0)[0]):
            step()
            lengths_ns.append(time.monotonic_ns() - began_ns)
            began_ns += lengths_ns[-1]
        if not sys.stdin.readline():
            return


def fill(allocate: Callable[[], object], refusal: type[Exception]) -> list[object]:
    """Allocates until the framework raises its own error, and prints that and the count as JSON."""
    held = []
    try:
        while True:
            held.append(allocate())
    except refusal as error:
        print(json.dumps({"allocations": len(held), "error": str(error)}), flush=True)
    return held
