"""What a tenant's processes say of their memory. `protocol.h` is the other end."""

import enum
from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

from fairslice.core.units import SECOND


class MemoryState(enum.IntEnum):
    AWAKE = 0
    LOCKED = 1  # the driver is moving its memory to the host
    SUSPENDED = 2
    RESTORING = 3
    REFUSED = 4  # it was told to suspend, and could not
    LOST = 5  # the driver did not bring it back, and its calls fail


class Obstacle(enum.IntEnum):
    """Why a process cannot be suspended. From `NOT_WRAPPED` on, that is for good."""

    NONE = 0
    NOT_YET_REHEARSED = 1
    HOST_MEMORY = 2
    NOT_WRAPPED = 3
    REHEARSAL = 4
    SHARED_MEMORY = 5
    SECOND_DRIVER = 6
    VERSION_1 = 7  # the arbiter says this for it


class ProcessMemory(NamedTuple):
    pid: int
    used_bytes: tuple[int, ...]  # by GPU, whether it is there or on the host
    revision: int = 0  # of the limits that it keeps to
    wanted_bytes: int = 0  # the allowance for which an allocation waits
    idle_ns: int = 0  # since its last call
    state: int = MemoryState.AWAKE
    obstacle: int = Obstacle.VERSION_1
    waiting_calls: int = 0  # for a wake
    woken_by: str = ""  # the latest call that was the first to wait


@dataclass(frozen=True)
class TenantMemory:
    """All its processes together."""

    is_confirmed: bool = True  # each keeps to the latest limits, which are stored
    states: frozenset[int] = frozenset()
    used_bytes: int = 0  # on its fullest GPU
    resident_bytes: int = 0  # the same, by NVML
    wanted_bytes: int = 0
    wants_wake: bool = False
    idle_s: float = 0
    obstacle: int = Obstacle.NONE
    woken_by: str = ""

    @classmethod
    def of(
        cls,
        processes: Collection[ProcessMemory],
        pids: Collection[int],
        revision: int | None,
        resident_bytes: int,
    ) -> "TenantMemory":
        """`pids` are those that may hold memory. `revision` is None until the latest is stored."""
        working = [each for each in processes if each.state != MemoryState.LOST]
        by_gpu = zip(*(each.used_bytes for each in working), strict=True)
        # One that holds nothing yet has had no chance to rehearse.
        judged = [p for p in processes if any(p.used_bytes) or p.obstacle != Obstacle.NOT_YET_REHEARSED]
        is_heard = revision is not None and set(pids) <= {each.pid for each in processes}
        return cls(
            is_confirmed=is_heard and all(each.revision == revision for each in processes),
            states=frozenset(each.state for each in processes),
            used_bytes=max(map(sum, by_gpu), default=0),
            resident_bytes=resident_bytes,
            wanted_bytes=max((each.wanted_bytes for each in working), default=0),
            wants_wake=any(each.waiting_calls or each.wanted_bytes for each in working),
            idle_s=min((each.idle_ns for each in working), default=0) / SECOND,
            obstacle=max((each.obstacle for each in judged), default=Obstacle.NONE),
            woken_by=next((each.woken_by for each in working if each.waiting_calls), ""),
        )

    @property
    def can_sleep(self) -> bool:
        return self.obstacle < Obstacle.NOT_WRAPPED and MemoryState.LOST not in self.states


UNHEARD = TenantMemory(is_confirmed=False)
