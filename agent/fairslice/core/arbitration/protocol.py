"""What the arbiter and a tenant's process say to each other."""

import enum
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from fairslice.core.units import MS

# A process publishes its progress as it polls, which may be this late.
POLL_NS = 2 * MS


class Gate(enum.IntEnum):
    CLOSED = 0  # launches wait
    TURN = 1  # launches go; the process closes the gate itself, and says so, when it falls idle
    FREE = 2  # launches go and nothing is reported: the tenant is alone and has no limit
    PERMIT = 3  # the next launch begins a turn without asking; the process says so afterwards
    STEP = 4  # one launch goes, and the gate closes behind it; the process then says how it stands


@dataclass(frozen=True, slots=True)
class Order:
    gate: Gate
    serial: int
    window_ns: int = 0  # how much estimated work the process may keep queued
    idle_ns: int = 0  # how long it may be idle and keep its turn; if CLOSED, drain before it must answer
    shared: bool = False  # others run too, so what it measures now would include their slices


@dataclass(frozen=True, slots=True)
class ProcessReport:
    """A process's whole state, so that a lost connection or a crossed message loses nothing."""

    serial: int  # of the last order that it obeyed
    wants: bool  # a launch is waiting at the closed gate
    busy: bool  # it is using its turn, or still has work on the GPU
    remaining_ns: int = 0  # its estimate of that work
    stuck: bool = False  # none of that work has finished for far longer than it should take
    idle_ns: int = 0  # it has just closed its own gate, having had no work for this long


class Progress(NamedTuple):
    """What a process has done, by its own events."""

    work_ns: int = 0  # a running total of the time in which its finished work ran, each moment counted once
    running_ns: int = 0  # the age of its oldest unfinished launch


class KernelTotals(NamedTuple):
    """Running totals, which show how a process would run side by side with others, and how it has."""

    sized_ns: int = 0  # GPU time of the kernels whose grids were seen
    filled_ns: int = 0  # the same, each times the part of the multiprocessors that its grid fills
    beside_ns: int = 0  # what the kernels that were timed in shared turns took
    beside_alone_ns: int = 0  # and what they take alone
    kernels: int = 0  # finished


class Peer(Protocol):
    """A process, as the caller knows it."""

    @property
    def concurrent(self) -> bool:
        """Whether its kernels can run at the same time as other processes', as under MPS."""

    def progress(self) -> Progress: ...

    def kernel_totals(self) -> KernelTotals: ...
