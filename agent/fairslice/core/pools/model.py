"""What a pass over the pools is told, and what it answers.

What a pass decides follows from its snapshot alone. Whatever must outlast it is a `Promise`, which the caller
stores on the pod and shows again in each later snapshot. All times are of one wall clock.
"""

import enum
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from fairslice.core.placement.model import GpuType, Node, Placement, Request
from fairslice.core.units import SECOND

# Takes the pods of any pool that has no limits. It has no guarantee unless it is given one itself.
DEFAULT_POOL = "default"
# From this priority up work is by default non-preemptible, and must stay within its pool's guarantee.
NON_PREEMPTIBLE_PRIORITY = 100


class ModelLimits(NamedTuple):
    guarantee_gpus: float = 0.0  # a part of the pool's whole guarantee, which serves no other model
    maximum_gpus: float = math.inf


class IdleRule(NamedTuple):
    """For preemptible pods that have not used their GPUs."""

    after_ns: int  # they are then the first victims
    warning_ns: int | None = None  # if set, they are warned then, and evicted this much later


@dataclass(frozen=True)
class PoolLimits:
    """A pool's figures at one moment. Those of a parent bind the sum of all the pools below it."""

    parent: str | None = None
    guarantee_gpus: float = 0.0
    weight: float = 1.0  # above 0
    maximum_gpus: float = math.inf
    models: Mapping[str, ModelLimits] = field(default_factory=dict)  # by a name that `names_model` takes
    idle: IdleRule | None = None


@dataclass(frozen=True)
class Settings:
    minimum_run_ns: int = 60 * SECOND  # before a pod may be preempted
    promise_timeout_ns: int = 120 * SECOND  # for evictions to be accepted, and again for the pod to bind
    gang_timeout_ns: int = 120 * SECOND  # the same for a gang, and for a partial gang to become whole
    # A pod that has been leaving for longer is stuck, and its room is no longer counted on. So an eviction
    # should grant no longer a grace period than this.
    longest_grace_ns: int = 600 * SECOND
    patience_ns: int = 60 * SECOND  # after which room is kept for work that smaller pods overtake
    # After this long, a disruption budget no longer keeps borrowed GPUs from work that has a guarantee.
    budget_patience_ns: int = 600 * SECOND
    usage_half_life_ns: int | None = None  # None: measured use is shown, but changes nothing
    # Patterns for priority classes that may be preempted all the same.
    preemptible_classes: tuple[str, ...] = ()
    most_starting_pods: float = math.inf  # in one pass, which splits no gang for it


class Gang(NamedTuple):
    name: str  # with its namespace
    size: int


class Promise(NamedTuple):
    """A place that is held for a waiting pod. Store every field exactly: `since_ns` also orders promises.

    With no placements it holds nothing, and only remembers a time: on a waiting pod, when its last promise
    lapsed; on a bound pod, since when its gang has been partial. One with placements means nothing on a
    bound pod, and may be left there.
    """

    placements: tuple[Placement, ...]  # one for each of the pod's parts
    since_ns: int  # when it was made, or became ready
    victims: tuple[str, ...] = ()  # pods to evict for it
    ready: bool = False  # the place is free
    lapses: int = 0  # how many of the pod's promises have timed out
    refused: tuple[str, ...] = ()  # victims of those that could not be evicted, and are now tried last


class PoolPod(NamedTuple):
    """A pod that waits or is bound. Leave out those that have ended, or were deleted before they bound."""

    key: str
    pool: str
    priority: int
    created_ns: int
    # One for each GPU container, all on one node. The first carries the pod's CPU and host memory.
    # A member of a gang that needs no GPU has one part, with `gpus` 0.
    parts: tuple[Request, ...]
    nodes: frozenset[str] | None = None  # those it may use; None: any. Share equal sets between pods.
    gang: Gang | None = None
    promise: Promise | None = None
    name: str = ""  # orders pods of one age, which the API gives only to the second
    preemptible: bool | None = None  # None: as its priority says
    # None: only if it is non-preemptible. True: also to bring its pool up to its guarantee.
    evicts: bool | None = None
    evicts_on: frozenset[str] | None = None  # the nodes on which that could let it start; None: all its nodes
    # It is of a rollout. If it is non-preemptible and the guarantee has no room for it, it borrows meanwhile.
    may_borrow: bool = False

    placements: tuple[Placement, ...] = ()  # empty until it is bound
    started_ns: int = 0  # when it was bound
    leaving_since_ns: int | None = None  # when its deletion was asked for
    budgets: tuple[str, ...] = ()  # the disruption budgets that cover it
    # The tenant's own word. It orders victims of one pool and priority, and spares no pool anything.
    progress: float = 0.0
    checkpoint_ns: int | None = None
    model: str = ""  # of its first GPU, which the snapshot's nodes lack while it is out of service
    idle_ns: int = 0  # for how long its node has seen it use none of its GPUs
    idle_warned_ns: int | None = None  # when it was told that it would be evicted for that

    @property
    def is_preemptible(self) -> bool:
        return self.priority < NON_PREEMPTIBLE_PRIORITY if self.preemptible is None else self.preemptible


@dataclass(frozen=True)
class Snapshot:
    now_ns: int
    pools: Mapping[str, PoolLimits]  # empty if no Pool is defined; parents exist, and form no cycle
    nodes: Sequence[Node]
    pods: Sequence[PoolPod]
    settings: Settings = Settings()
    # By node: the CPU and host memory of the pods that are not in `pods`.
    other_load: Mapping[str, Request] = field(default_factory=dict)
    withheld: Sequence[Placement] = ()  # GPU memory that is held outside any pod's quota
    budgets: Mapping[str, int] = field(default_factory=dict)  # the disruptions that each allows now
    succeeded: Mapping[str, int] = field(default_factory=dict)  # by gang: members that have Succeeded
    # By pool: the GPUs that its own pods keep busy now.
    busy_gpus: Mapping[str, float] = field(default_factory=dict)
    # By pool: `PoolStatus.measured_gpus` from the pass at `measured_at_ns`.
    measured_gpus: Mapping[str, float] = field(default_factory=dict)
    measured_at_ns: int = 0
    owed_since_ns: Mapping[str, int] = field(default_factory=dict)  # as the last pass left it


class WaitReason(enum.Enum):
    """Why a pod waits. The values are fit for a condition's reason."""

    ROOM = "NoRoom"
    VICTIMS = "MakingRoom"
    GUARANTEE = "OverGuarantee"
    MAXIMUM = "OverMaximum"
    BEHIND = "BehindOtherWork"
    GANG_INCOMPLETE = "GangIncomplete"
    GANG_MISMATCH = "GangMismatch"
    RESTING = "BackingOff"


_WAITS = {
    WaitReason.ROOM: "no node has room for it",
    WaitReason.VICTIMS: "a place is held for it, which other pods have yet to leave",
    WaitReason.GUARANTEE: "non-preemptible work would exceed the guarantee of pool {pool}{model}; "
    "preemptible work could borrow",
    WaitReason.MAXIMUM: "it would exceed the maximum of pool {pool}{model}",
    WaitReason.BEHIND: "what is left to pool {pool} is for work that is ahead of it",
    WaitReason.GANG_INCOMPLETE: "the rest of its gang is not there yet",
    WaitReason.GANG_MISMATCH: (
        "the members of its gang differ in pool, preemptibility or gang-size: make them agree"
    ),
    WaitReason.RESTING: "it did not start in the place that was held for it, and will be tried again",
}
MAY_NOT_EVICT = "its pool's guarantee covers it, but its priority class or a label keeps it from evicting"
_PLACE = re.compile(r"number ([0-9]{1,9}) in its pool's queue: ")


def split_place(message: str) -> tuple[int | None, str]:
    """The place in the queue and the cause, from a `Wait.message`."""
    match = _PLACE.match(message)
    return (int(match[1]), message[match.end() :]) if match else (None, message)


class Wait(NamedTuple):
    reason: WaitReason
    pool: str  # the pool whose limit is in the way, which may be a parent; else the pod's own
    place: int | None = None  # in its own pool's queue, from 1; a gang has one place. None: not in the queue
    model: str = ""  # if the limit is for one model
    may_not_evict: bool = False  # only that keeps it from taking borrowed GPUs back

    @property
    def only_for_room(self) -> bool:
        """Whether another node would let it start."""
        return self.reason is WaitReason.ROOM

    @property
    def message(self) -> str:
        cause = _WAITS[self.reason].format(pool=self.pool, model=self.model and f" for {self.model}")
        cause += f"; {MAY_NOT_EVICT}" * self.may_not_evict
        return cause if self.place is None else f"number {self.place} in its pool's queue: {cause}"


class EvictionCause(enum.Enum):
    """Why a pod is evicted. The values complete a sentence."""

    ROOM = "work within its pool's guarantee needs the room"
    MAXIMUM = "its pool is at its maximum, and work within a guarantee comes first"
    PARTIAL_GANG = "its gang has lacked members for too long"
    IDLE = "it has not used its GPU for as long as its pool allows"


class Eviction(NamedTuple):
    victim: str
    cause: EvictionCause
    taker: str | None  # the pod whose promise names it; None if it is for no pod
    despite_budgets: bool = False


class ModelStatus(NamedTuple):
    guarantee_gpus: float
    maximum_gpus: float
    in_use_gpus: float


class Headroom(NamedTuple):
    """How much more a pool may start now on one type of card, if there is room."""

    preemptible_gpus: float
    non_preemptible_gpus: float


class PoolStatus(NamedTuple):
    """A pool's figures, with those of the pools below it."""

    guarantee_gpus: float
    maximum_gpus: float
    fair_share_gpus: float  # what it is due, given what every pool wants
    in_use_gpus: float  # by bound pods
    borrowed_gpus: float  # the part of that above the guarantee
    measured_gpus: float  # busy GPUs; with a half-life, their fading average
    waiting: int  # pods that are not bound and not ready
    node_weight: float  # of its own pods, for spare time on a GPU: a parent's is divided among its children
    models: Mapping[str, ModelStatus] = {}  # those for which it has figures
    headroom: Mapping[GpuType, Headroom] = {}  # for its own pods


@dataclass
class Decisions:
    """Store `promises` first. Evict for a pod, or let it through, only once all of its gang's are stored.

    Each pod that is not bound is in `ready` or in `waits`.
    """

    # Only those that change. None: remove it.
    promises: dict[str, Promise | None] = field(default_factory=dict)
    # All that are due now: each is repeated in every pass until its victim is seen leaving.
    evictions: list[Eviction] = field(default_factory=list)
    # Pods that may bind. Each has a promise, except that with no Pool a pod outside a gang needs none.
    # The promised place is free, even where pods that are leaving, promises and `kept` add up to more than
    # there is. Any other place must be clear of all those, and on cards no smaller than the promised ones:
    # the same slices are a larger part of a smaller card, and would cost the pool more.
    ready: set[str] = field(default_factory=set)
    waits: dict[str, Wait] = field(default_factory=dict)
    first_for_room: list[str] = field(default_factory=list)  # of each pool, the first that lack only room
    # Pods that their guarantee covers, but found no victims. Far back in a queue, only one of each kind.
    would_evict: set[str] = field(default_factory=set)
    # The pods that will be evicted unless they use their GPUs, each with the length of its warning.
    idle: dict[str, int] = field(default_factory=dict)
    # Room, partly still in use, that is left to drain for large work. Each pass says it anew.
    kept: list[Placement] = field(default_factory=list)
    statuses: dict[str, PoolStatus] = field(default_factory=dict)  # for each pool, and the default one
    # For each bound pod: its part, by size, of what its pool holds above its guarantee.
    borrowed_gpus: list[tuple[PoolPod, float]] = field(default_factory=list)
    # By waiting pod, or a gang's first: since when its guarantee has covered it, with no victims to be had.
    owed_since_ns: dict[str, int] = field(default_factory=dict)
