"""What a usage report starts from, and what it says."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Literal, NamedTuple

from fairslice.core.accounting.bills import Item, Payer
from fairslice.core.messages import Message
from fairslice.core.requests.request import model_words, names_model

Grouping = Literal["pool", "namespace", "workload"]

MOMENTS = 96  # in a timeline
ANY_MODEL = "default"  # the name of the price for models that have none of their own


@dataclass(frozen=True)
class Prices:
    by_name: Mapping[str, float]  # of a GPU-hour

    def of(self, model: str) -> float | None:
        """The name with the most words wins, so that `A100 80GB` goes before `A100`."""
        names = [name for name in self.by_name if name != ANY_MODEL and names_model(name, model)]
        return self.by_name.get(max(names, key=lambda name: len(model_words(name)), default=ANY_MODEL))


class ContainerKey(NamedTuple):
    namespace: str
    workload: str
    container: str


class ContainerUse(NamedTuple):
    """The least that any of a workload's pods asked for on one GPU, and the most that any used."""

    limit_bytes: float
    time_share: float
    peak_bytes: float
    demand: float | None  # None: no pod lasted long enough to tell
    may_need_more: bool  # it was refused memory, or some of its use was not measured


class Moment(Message):
    at: datetime
    reserved_gpus: float
    used_gpus: float


@dataclass(frozen=True)
class Observations:
    start: datetime
    end: datetime
    gpu_hours: Mapping[Payer, Mapping[Item, float]]
    containers: Mapping[ContainerKey, ContainerUse] = field(default_factory=dict)
    timeline: Sequence[Moment] = ()
    warnings: Sequence[str] = ()  # of the source, such as that a part of it did not answer


class UsageLine(Message):
    """The names that the report is not grouped by are None, and so are all those of the total."""

    pool: str | None = None
    namespace: str | None = None
    workload: str | None = None
    model: str | None = None
    reserved_gpu_hours: float
    used_gpu_hours: float
    borrowed_gpu_hours: float
    wasted_gpu_hours: float
    cost: float | None  # None: no price is known
    wasted_cost: float | None
    # Memory loans, which have no price.
    borrowed_memory_gib_hours: float = 0
    suspended_hours: float = 0
    wake_hours: float = 0


class Saving(Message):
    namespace: str
    workload: str
    container: str
    memory_bytes: int
    peak_bytes: int
    suggested_memory_bytes: int
    time_share: float
    demand: float | None
    suggested_time_share: float
    gpu_hours: float  # that the period would have cost less, at least
    cost: float | None


class UsageReport(Message):
    start: datetime
    end: datetime
    by: Grouping
    lines: tuple[UsageLine, ...]
    total: UsageLine
    savings: tuple[Saving, ...]
    timeline: tuple[Moment, ...]
    notes: tuple[str, ...]
