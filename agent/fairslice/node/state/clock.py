"""The time by which tenants are aged and billed."""

import time
from dataclasses import dataclass


@dataclass(frozen=True)
class Clock:
    """Unix time, but for the jumps since the first agent of this boot began. This is stored on disk."""

    boot_id: str
    booted_s: float

    @classmethod
    def resume(cls, stored: "Clock | None", boot_id: str) -> "Clock":
        return stored if stored and stored.boot_id == boot_id else cls(boot_id, time.time() - _uptime_s())

    def now_s(self) -> float:
        return self.booted_s + _uptime_s()


def _uptime_s() -> float:
    return time.clock_gettime(time.CLOCK_BOOTTIME)
