"""The cluster in virtual time. It carries out each pass at once, and an evicted job asks again."""

import itertools
import math
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from datetime import timedelta

from fairslice.core.pool_specs.policy import PoolPolicy
from fairslice.core.pools.decide import decide
from fairslice.core.pools.model import Decisions, Gang, PoolPod, Snapshot
from fairslice.core.units import SECOND
from fairslice.sim.pools.jobs import Flood, Job, Play
from fairslice.sim.pools.record import Moment, Record

# Passes follow events, but no closer than this. It is also how long an evicted pod takes to leave.
STEP_S = 30
# While nothing happens they grow rarer, down to each quarter of an hour, when a schedule may change.
_IDLE_S = 900
# A longer run takes longer steps, which bounds its time and its memory.
_MOST_PASSES = 200_000


@dataclass(eq=False)
class _Try:
    """One set of pods of a job."""

    job: Job
    pods: dict[str, PoolPod]
    flood: Flood | None
    saved_s: float | None  # the work that earlier tries have kept; None if there were none
    started_s: float | None = None
    leaves_s: float = math.inf
    is_evicted: bool = False

    @property
    def held_gpus(self) -> float:
        return 0 if self.started_s is None else self.job.gpus

    def checkpointed_s(self, now_s: float) -> float:
        """The work that this try has saved."""
        ran_s = now_s - (self.started_s or 0)
        return ran_s - ran_s % self.job.checkpoint_s if self.job.checkpoint_s else 0


@dataclass
class _Cluster:
    play: Play
    policy: PoolPolicy
    record: Record
    now_s: float = 0
    tries: dict[str, _Try] = field(default_factory=dict)
    numbers: Iterator[int] = field(default_factory=itertools.count)
    measured_gpus: dict[str, float] = field(default_factory=dict)
    measured_at_s: float = 0

    def submit(self, job: Job, flood: Flood | None = None, saved_s: float | None = None) -> None:
        name = f"{next(self.numbers):09}"
        gang = Gang(name, job.pods) if job.pods > 1 else None
        created_ns = _ns(job.submitted_s if saved_s is None else self.now_s)
        keys = [f"{name}/{rank}" for rank in range(job.pods)]
        pods = {
            key: PoolPod(key, job.pool, job.priority, created_ns, (job.request,), gang=gang) for key in keys
        }
        self.tries[name] = _Try(job, pods, flood, saved_s)

    def step(self, arrivals: deque[Job]) -> tuple[bool, bool]:
        """Bring it up to `now_s`. Returns whether anything changed, and whether any pod still waits."""
        busy_gpus = self._sum(lambda each: each.held_gpus * each.job.busy)
        count = len(self.tries)
        self._let_leave()
        changed = len(self.tries) < count or bool(arrivals and arrivals[0].submitted_s <= self.now_s)
        while arrivals and arrivals[0].submitted_s <= self.now_s:
            self.submit(arrivals.popleft())
        self._top_up()

        terms = self.policy.limits(self.play.capacity_gpus, self.play.start + timedelta(seconds=self.now_s))
        snapshot = Snapshot(
            _ns(self.now_s),
            terms,
            self.play.nodes,
            list(self._pods()),
            self.play.settings,
            busy_gpus=busy_gpus,
            measured_gpus=self.measured_gpus,
            measured_at_ns=_ns(self.measured_at_s),
        )
        decisions = decide(snapshot)
        self._carry_out(decisions)
        self._note(decisions)
        return changed or bool(decisions.promises), bool(decisions.waits)

    def _let_leave(self) -> None:
        for name, each in list(self.tries.items()):
            if each.leaves_s <= self.now_s:
                del self.tries[name]
                self.record.finished[each.job.pool] += not each.is_evicted

    def _top_up(self) -> None:
        waiting = Counter(each.flood for each in self.tries.values() if each.started_s is None)
        for flood in self.play.floods:
            if flood.from_s <= self.now_s < flood.until_s:
                for _ in range(flood.backlog - waiting[flood]):
                    self.submit(flood.job_at(self.now_s), flood)
            elif waiting[flood]:  # it has no more work: only what has already run comes back
                unwanted = [name for name, each in self.tries.items() if each.flood is flood]
                for name in unwanted:
                    if self.tries[name].started_s is None and self.tries[name].saved_s is None:
                        del self.tries[name]

    def _pods(self) -> Iterator[PoolPod]:
        """A job that saves its work also says how far it is."""
        for each in self.tries.values():
            if each.started_s is None or not each.job.checkpoint_s:
                yield from each.pods.values()
            else:
                progress = ((each.saved_s or 0) + self.now_s - each.started_s) / max(each.job.work_s, 1)
                checkpoint_ns = _ns(each.started_s + each.checkpointed_s(self.now_s))
                yield from (
                    pod._replace(progress=progress, checkpoint_ns=checkpoint_ns) for pod in each.pods.values()
                )

    def _carry_out(self, decisions: Decisions) -> None:
        for key, promise in decisions.promises.items():
            pods = self._try_of(key).pods
            pods[key] = pods[key]._replace(promise=promise)
        for victim in dict.fromkeys(self._try_of(eviction.victim) for eviction in decisions.evictions):
            self._evict(victim)
        for each in set(map(self._try_of, decisions.ready)):
            self._bind(each)

    def _evict(self, victim: _Try) -> None:
        job, saved_s = victim.job, victim.checkpointed_s(self.now_s)
        victim.is_evicted, victim.leaves_s = True, self.now_s + STEP_S
        victim.pods = {
            key: pod._replace(leaving_since_ns=_ns(self.now_s)) for key, pod in victim.pods.items()
        }
        self.record.evictions_s[job.pool].append(self.now_s)
        self.record.lost_gpu_seconds[job.pool] += job.gpus * (self.now_s - (victim.started_s or 0) - saved_s)
        self.submit(job, victim.flood, (victim.saved_s or 0) + saved_s)

    def _bind(self, each: _Try) -> None:
        each.started_s, each.leaves_s = self.now_s, self.now_s + each.job.work_s - (each.saved_s or 0)
        for key, pod in each.pods.items():
            assert pod.promise
            each.pods[key] = pod._replace(placements=pod.promise.placements, started_ns=_ns(self.now_s))
        if each.saved_s is None:
            self.record.waits_s[each.job.pool].append(self.now_s - each.job.submitted_s)

    def _note(self, decisions: Decisions) -> None:
        statuses, with_parents = decisions.statuses, self.record.with_parents
        self.measured_gpus = {name: pool_status.measured_gpus for name, pool_status in statuses.items()}
        self.measured_at_s = self.now_s
        moment = Moment(
            self.now_s,
            {name: pool_status.guarantee_gpus for name, pool_status in statuses.items()},
            {name: pool_status.fair_share_gpus for name, pool_status in statuses.items()},
            with_parents(self._sum(lambda each: each.held_gpus)),
            with_parents(self._sum(lambda each: each.held_gpus * each.job.busy)),
            with_parents(self._sum(lambda each: each.started_s is None)),
        )
        self.record.moments.append(moment)

    def _sum(self, amount: Callable[[_Try], float]) -> dict[str, float]:
        sums: dict[str, float] = defaultdict(float)
        for each in self.tries.values():
            sums[each.job.pool] += amount(each)
        return sums

    def _try_of(self, key: str) -> _Try:
        return self.tries[key.partition("/")[0]]


def run(play: Play, policy: PoolPolicy, watch: Callable[[float], None] = lambda now_s: None) -> Record:
    record = Record(policy.limits(play.capacity_gpus, play.start), play.capacity_gpus, play.seconds)
    cluster = _Cluster(play, policy, record)
    arrivals = deque(sorted(play.jobs, key=lambda job: job.submitted_s))
    turns_s = [at_s for flood in play.floods for at_s in (flood.from_s, flood.until_s)]
    has_schedules = any(pool.schedules for pool in policy.pools.values())
    quarter_hour_phase_s = play.start.timestamp() % _IDLE_S
    changed_s = 0.0
    while (now_s := cluster.now_s) < play.seconds:
        changed, some_wait = cluster.step(arrivals)
        changed_s = now_s if changed else changed_s
        watch(now_s)
        events_s = [play.seconds, *(each.leaves_s for each in cluster.tries.values())]
        events_s += [at_s for at_s in turns_s if at_s > now_s]
        if arrivals:
            events_s.append(arrivals[0].submitted_s)
        if some_wait or play.floods:  # for the minimum run time, the patience, and a backlog that has run out
            events_s.append(now_s + min(max(2 * (now_s - changed_s), 2 * STEP_S), _IDLE_S))
        if has_schedules:
            events_s.append(now_s + _IDLE_S - (now_s + quarter_hour_phase_s) % _IDLE_S)
        cluster.now_s = max(min(events_s), now_s + max(STEP_S, play.seconds / _MOST_PASSES))
    return record


def _ns(seconds: float) -> int:
    return round(seconds * SECOND)
