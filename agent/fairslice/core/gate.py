"""What the arbiter and a tenant's process say to each other."""

import enum
from dataclasses import dataclass


class Gate(enum.IntEnum):
    CLOSED = 0  # launches wait
    TURN = 1  # launches go; the process closes the gate itself, and says so, when it falls idle
    FREE = 2  # the tenant is alone and has no limit: launches go and nothing is reported


@dataclass(frozen=True, slots=True)
class Order:
    gate: Gate
    serial: int
    window_ns: int = 0  # how much estimated work the process may keep queued
    idle_ns: int = 0  # how long it may have nothing queued and keep its turn


@dataclass(frozen=True, slots=True)
class Report:
    """A process's whole state, so that a lost connection or a crossed message loses nothing."""

    serial: int  # of the last order that it obeyed
    wants: bool  # a launch is waiting at the closed gate
    busy: bool  # it is using its turn, or still has work on the GPU
    remaining_ns: int = 0  # its estimate of that work
