"""What an explanation starts from, and what it says."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime
from typing import Literal, NamedTuple

from fairslice.core.messages import Message
from fairslice.core.reports.pod_reports import ContainerReport
from fairslice.core.reports.profiles import Profile
from fairslice.core.scheduling.profile_store import StoredProfiles

CauseName = Literal[
    "WaitingForPool",
    "WaitingForGang",
    "WaitingForRoom",
    "WaitingForScheduler",
    "WaitingForNode",
    "NotTranslated",
    "InvalidRequest",
    "RefusedByNode",
    "Evicted",
    "NotRunning",
    "NoGPU",
    "NoFigures",
    "OutOfMemory",
    "OutOfHostMemory",
    "Resizing",
    "ResizeRefused",
    "WaitingForMemory",
    "Suspended",
    "Borrowing",
    "CannotBorrow",
    "NotEnforced",
    "FaultyCard",
    "SlowedCard",
    "AtOwnLimit",
    "FairContention",
    "BelowShare",
    "NotSubmitting",
    "Unhindered",
    "Ended",
]


class Condition(NamedTuple):
    holds: bool
    reason: str = ""
    message: str = ""


class ContainerState(NamedTuple):
    state: Literal["waiting", "running", "terminated"] = "running"
    reason: str = ""
    message: str = ""
    exit_status: int | None = None  # of its latest run that has ended
    exit_reason: str = ""


class Event(Message):
    reason: str
    message: str


@dataclass(frozen=True)
class PodState:
    """What Kubernetes knows of it."""

    namespace: str
    name: str
    uid: str = ""
    node: str = ""
    phase: str = "Running"
    reason: str = ""
    message: str = ""
    scheduler: str = ""
    gates: tuple[str, ...] = ()
    conditions: Mapping[str, Condition] = field(default_factory=dict)  # by type
    containers: Mapping[str, ContainerState] = field(default_factory=dict)
    gpu_containers: tuple[str, ...] = ()  # those that ask for slices or a ticket
    events: tuple[Event, ...] = ()  # fairslice's latest warning of each kind
    remembered: StoredProfiles | None = None
    untranslated: str | None = None  # the other system that it is still written for
    left_to_nvidia: bool = False


class Cause(Message):
    name: CauseName
    container: str | None = None
    summary: str
    cure: str | None = None


class Suggestion(Message):
    container: str
    request: dict[str, str]  # as its owner would write it, in the agent's mode
    basis: str
    command: str | None = None  # that has the same effect with no restart


class Remembered(Message):
    container: str
    workload: str
    profile: Profile


class Explanation(Message):
    namespace: str
    pod: str
    phase: str
    node: str | None
    pool: str | None
    reported_at: datetime | None
    causes: tuple[Cause, ...]  # at least one
    suggestions: tuple[Suggestion, ...]
    containers: tuple[ContainerReport, ...]
    remembered: tuple[Remembered, ...]  # for the containers that have no profile of their own yet
    events: tuple[Event, ...]
