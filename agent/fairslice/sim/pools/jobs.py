"""What is played: jobs, and where they come from."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import datetime

from fairslice.core.placement.model import WHOLE_MILLI, GpuCapacity, Node, Request
from fairslice.core.pools.model import Settings

MAX_PODS = 200_000
MAX_GANG_SIZE = 10_000
MAX_HOURS = 24 * 366
LOW_PRIORITY = 50
_PLENTY = 10**12  # of CPU and host memory


@dataclass(frozen=True)
class Job:
    pool: str
    priority: int
    request: Request  # of each pod, on cards of a thousand slices
    pods: int  # more than one make a gang
    submitted_s: float
    work_s: float
    busy: float = 1.0  # the part of its GPUs' time that it really uses
    checkpoint_s: float | None = None  # how often it saves its work

    @property
    def gpus(self) -> float:
        return self.pods * self.request.gpus * self.request.slices / WHOLE_MILLI


@dataclass(frozen=True, eq=False)
class Flood:
    """A workload that submits without end: between two times, it keeps so many jobs waiting."""

    from_s: float
    until_s: float
    backlog: int
    job_at: Callable[[float], Job]


@dataclass(frozen=True)
class Play:
    nodes: Sequence[Node]
    jobs: Sequence[Job]
    seconds: float
    floods: Sequence[Flood]
    start: datetime
    settings: Settings

    @property
    def capacity_gpus(self) -> int:
        return sum(len(node.gpus) for node in self.nodes)


def alike_nodes(count: int, gpus: int) -> list[Node]:
    """Nodes that lack nothing but GPUs."""
    cards = tuple(GpuCapacity(str(index), "", WHOLE_MILLI) for index in range(gpus))
    return [Node(f"node-{index}", _PLENTY, _PLENTY, cards) for index in range(count)]
