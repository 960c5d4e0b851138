"""Waiting for a condition, with a bound."""

import time
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")

FIRST_PAUSE_S = 0.1
# Most conditions run kubectl, which would otherwise take the CPU from what they wait for.
LONGEST_PAUSE_S = 1.0


def wait_until(what: str, condition: Callable[[], T | None], timeout_s: float = 90) -> T:
    """Returns the first true value of `condition`. `what` completes "waiting until ..."."""
    deadline = time.monotonic() + timeout_s
    pause_s = FIRST_PAUSE_S
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"gave up after {timeout_s:g} s of waiting until {what}")
        time.sleep(pause_s)
        pause_s = min(pause_s * 1.5, LONGEST_PAUSE_S)
    return value
