"""A node's report on one pod, which is the status of its GPUPod, and which reports are worth a write."""

import math
from collections.abc import Collection
from datetime import datetime
from typing import Literal

from fairslice.core.messages import Message
from fairslice.core.reports.node_reports import USE_INTERVAL_S, NodeReport, differ
from fairslice.core.reports.profiles import Profile
from fairslice.core.units import format_bytes, slices_for

Mode = Literal["node", "controller", "kai", "standalone"]

# What a whole node may write, however many pods it has.
WRITES_PER_S, BURST = 1.0, 30
# An unchanged report is written again, so that an old one shows a silent agent.
HEARTBEAT_S = 600.0
# A smaller change, as a part of the time or of the quota, is no news.
NOTABLE = 0.05


class Pace(Message):
    """Parts of the last seconds."""

    busy: float = 0
    entitled: float = 0
    waiting: float = 0
    throttled: float = 0  # the part of `waiting` in which its own limit held it
    side_by_side: float = 0  # it ran beside others under the hybrid, of which `busy` has only its part

    @property
    def demand(self) -> float:
        """The part in which it had work. Beside a kernel that does not end it neither runs nor waits."""
        return min(1, max(max(self.busy, self.side_by_side) + self.waiting, self.entitled))


class MemoryRefusal(Message):
    """The latest one."""

    count: int
    size_bytes: int
    used_bytes: int
    at: datetime | None = None  # None: before the agent last started


class GpuUsage(Message):
    """What a container has of one GPU."""

    uuid: str
    index: int = 0
    model: str = ""
    card_bytes: int = 0
    sharing: str = "turns"
    nvlink_group: int | None = None
    problem: str | None = None
    slowdowns: tuple[str, ...] = ()
    busy_neighbours: int = 0
    quota_bytes: int  # 0: it uses a GPU of which it has no slices
    used_bytes: int = 0
    peak_bytes: int = 0
    context_bytes: int = 0  # at its highest
    unenforced_bytes: int = 0
    refusal: MemoryRefusal | None = None


class ElasticMemory(Message):
    """Of a container that has asked for a resize or has a limit, or whose guarantee was lent out."""

    wanted_bytes: int = 0  # by its latest resize
    resize: str = "done"  # or waiting, or refused
    resize_note: str | None = None
    limit_bytes: int = 0
    ceiling_bytes: int = 0  # the most that it may hold now
    loan_problem: str | None = None
    state: str = "awake"  # or suspending, suspended or waking
    borrowed_bytes: int = 0
    suspended_bytes: int = 0
    lent_bytes: int = 0  # of its guarantee, what borrowers have yet to give back
    suspensions: int = 0
    wake_seconds: float = 0  # for which its calls have waited
    woken_by: str | None = None

    def facts(self) -> object:
        sizes = self.borrowed_bytes, self.suspended_bytes, self.lent_bytes
        return self.wanted_bytes, self.resize, self.limit_bytes, self.loan_problem, [*map(bool, sizes)]


class ContainerReport(Message):
    name: str
    ended: bool = False
    enforcement: str = "enforce"
    claim: str | None = None  # the ResourceClaim by which it asked, if it did
    arbiter_down: bool = False
    time_share: float = 0
    time_limit: float = 1
    ceiling: float = 1  # its part of the multiprocessors, where a GPU is shared in space
    recent: Pace | None = None  # None until it has been measured
    idle_since: datetime | None = None
    mean_busy: float = 0  # since it was admitted
    # These three begin again with the agent.
    highest_demand: float = 0
    observed_seconds: int = 0
    profile: Profile | None = None
    gpus: tuple[GpuUsage, ...] = ()
    resizable: bool = False
    memory: ElasticMemory | None = None

    def facts(self) -> object:
        gpus = [
            (gpu.uuid, gpu.problem, gpu.quota_bytes, bool(gpu.unenforced_bytes), bool(gpu.refusal))
            for gpu in self.gpus
        ]
        settings = self.enforcement, self.time_share, self.time_limit
        return self.name, self.ended, self.arbiter_down, settings, gpus, self.memory and self.memory.facts()

    def use(self) -> list[float]:
        pace = self.recent or Pace()
        values = [
            pace.busy,
            pace.entitled,
            pace.waiting,
            pace.throttled,
            pace.side_by_side,
            self.highest_demand,
        ]
        # Advice waits for a container to be known well, so each doubling of that time is news.
        values += [not self.recent, not self.idle_since, (self.observed_seconds // 60).bit_length()]
        for gpu in self.gpus:
            values += [gpu.used_bytes / max(gpu.quota_bytes, 1), slices_for(gpu.peak_bytes)]
            values += [len(gpu.slowdowns), gpu.refusal.count if gpu.refusal else 0]
        return values

    def is_news_after(self, old: "ContainerReport") -> bool:
        """`old` has the same facts."""
        if self.profile and old.profile:
            # Time that is lost side by side shows in no other figure.
            lost = (self.profile.side_by_side_slowdown or 1) / (old.profile.side_by_side_slowdown or 1)
            if self.profile.category != old.profile.category or abs(lost - 1) >= 2 * NOTABLE:
                return True
        elif self.profile or old.profile:
            return True
        return differ(old.use(), self.use(), NOTABLE)


class PodReport(Message):
    """Under a standalone agent each command is a pod of one container, with no namespace."""

    namespace: str = ""
    name: str
    pod_uid: str = ""
    node: str = ""
    mode: Mode = "node"
    pool: str = "default"
    reported_at: datetime
    containers: tuple[ContainerReport, ...] = ()

    def is_overdue(self, now: datetime) -> bool:
        """The minute is for the writes of other pods, which may be ahead of its heartbeat."""
        return (now - self.reported_at).total_seconds() > HEARTBEAT_S + 60

    def is_stale(self, now: datetime) -> bool:
        return (now - self.reported_at).total_seconds() > 2 * HEARTBEAT_S

    def summary(self) -> dict[str, str]:
        """The columns of `kubectl get gpupods`."""
        gpus = [gpu for container in self.containers for gpu in container.gpus]
        running = [container for container in self.containers if not container.ended]
        paces = [container.recent or Pace() for container in running]
        held = [gpu for container in running for gpu in container.gpus]
        return {
            "quota": format_bytes(sum(gpu.quota_bytes for gpu in held or gpus)),
            "used": format_bytes(sum(gpu.used_bytes for gpu in held)),
            "refusals": str(sum(gpu.refusal.count for gpu in gpus if gpu.refusal)),
            "share": f"{sum(container.time_share for container in running):.0%}",
            "busy": f"{sum(pace.busy for pace in paces):.0%}",
            "waiting": f"{sum(pace.waiting for pace in paces):.0%}",
            "profile": ",".join(each.profile.category for each in running or self.containers if each.profile),
        }


class AgentReport(Message):
    """What an agent serves at /report."""

    node: str
    status: NodeReport
    pods: tuple[PodReport, ...]


class Backlog:
    """Chooses which reports to write. Changes of use get only the upper half of the burst, so that a
    refusal or an end need not wait behind them."""

    def __init__(self) -> None:
        self._tried: dict[str, tuple[PodReport | None, float]] = {}  # by UID; None: the write failed
        self._credit, self._credited_s = float(BURST), -math.inf

    def due(self, reports: Collection[PodReport], now_s: float) -> list[PodReport]:
        self._credit = min(BURST, self._credit + (now_s - self._credited_s) * WRITES_PER_S)
        self._credited_s = now_s
        self._tried = {each.pod_uid: self._tried.get(each.pod_uid, (None, -math.inf)) for each in reports}
        ranked = [
            (reserve, self._tried[each.pod_uid][1], each)
            for each in reports
            if (reserve := self._reserve(each, now_s)) is not None
        ]
        ranked.sort(key=lambda entry: entry[:2])
        return [
            report for place, (reserve, _, report) in enumerate(ranked, 1) if place + reserve <= self._credit
        ]

    def tried(self, report: PodReport, succeeded: bool, now_s: float) -> None:
        self._credit -= 1
        self._tried[report.pod_uid] = report if succeeded else None, now_s

    def _reserve(self, new: PodReport, now_s: float) -> int | None:
        """The credit that writing it must leave. None if it is no news."""
        old, tried_s = self._tried[new.pod_uid]
        age_s = now_s - tried_s
        if old is None:
            return 0 if age_s >= USE_INTERVAL_S else None
        if [each.facts() for each in old.containers] != [each.facts() for each in new.containers]:
            return 0
        if age_s < USE_INTERVAL_S or all(each.ended for each in new.containers):
            return None
        changed = any(map(ContainerReport.is_news_after, new.containers, old.containers))
        return BURST // 2 if changed or age_s >= HEARTBEAT_S else None
