"""Who may be preempted, and who should be first."""

import contextlib
import functools
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence

from fairslice.core.pools.accounts import PoolAccount
from fairslice.core.pools.capacity import LATER, FreeCapacity, FreeResources
from fairslice.core.pools.model import EvictionCause, Snapshot
from fairslice.core.pools.model_limits import ModelRules
from fairslice.core.pools.work import Job, PendingGroup

NEARLY_FINISHED = 0.9

# What evicting costs within a pool, the weightiest first:
# the highest priority, the jobs that are nearly finished, the pods, and the work lost (GPUs times time).
Loss = tuple[int, int, int, int]
# For a pool and those above it, from the top down: how far each is *below* its fair share.
Rank = tuple[float, ...]
IDLE_RANK: Rank = (-math.inf,)  # of a job that its own pool has called idle, which goes before any pool


def rank(account: PoolAccount) -> Rank:
    """Pools furthest above their fair share come first. Nothing that a tenant writes has a say in it."""
    return tuple([each.fair_ppm - each.later.total_ppm for each in reversed(account.path)])


def is_in_the_way(job: Job) -> bool:
    """Whether a job that is booked to stay overdraws its room or its pool, as promises stand."""
    return job.account.overdrawn(False, LATER, job.charge.by_model) or any(
        resources.overdrawn(LATER) for resources, _, _ in job.claims
    )


class Victims:
    def __init__(
        self, snapshot: Snapshot, capacity: FreeCapacity, jobs: Sequence[Job], model_rules: ModelRules
    ) -> None:
        self._snapshot, self._capacity, self._jobs, self._model_rules = snapshot, capacity, jobs, model_rules
        self.has_doomed = False
        self._allowed = Counter(snapshot.budgets)
        self._overdue: PoolAccount | None = None

    def is_overdue(self, group: PendingGroup) -> bool:
        """Whether it has waited so long that other pools' disruption budgets no longer hold it back."""
        snapshot = self._snapshot
        waited_ns = snapshot.now_ns - snapshot.owed_since_ns.get(group.pods[0].key, snapshot.now_ns)
        return bool(snapshot.budgets) and waited_ns >= snapshot.settings.budget_patience_ns

    @contextlib.contextmanager
    def despite_budgets(self, group: PendingGroup) -> Iterator[None]:
        """Sets those aside, if the group is overdue. Its own pool's budgets are its team's own choice."""
        self._overdue = group.account if self.is_overdue(group) else None
        try:
            yield
        finally:
            self._overdue = None

    @functools.cached_property
    def losses(self) -> dict[Job, Loss]:
        """The jobs that are preemptible, have had their minimum run time, and can be evicted at all."""
        now_ns = self._snapshot.now_ns
        started_by_ns = now_ns - self._snapshot.settings.minimum_run_ns
        return {
            job: _loss(job, now_ns)
            for job in self._jobs
            if not (job.non_preemptible or job.stuck or job.started_ns > started_by_ns)
        }

    @functools.cached_property
    def by_account(self) -> dict[PoolAccount, list[Job]]:
        """Each pool's, the cheapest first."""
        found = defaultdict(list)
        for job in sorted(self.losses, key=lambda job: (self.losses[job], job.pods[0].key)):
            found[job.account].append(job)
        return found

    @functools.cached_property
    def idle(self) -> list[Job]:
        return sorted(
            (job for job in self.losses if job.is_idle), key=lambda job: (self.losses[job], job.pods[0].key)
        )

    @functools.cached_property
    def by_resources(self) -> dict[FreeResources, dict[Job, tuple[int, int]]]:
        """What each holds of each GPU and host."""
        found: dict[FreeResources, dict[Job, tuple[int, int]]] = defaultdict(dict)
        for job in self.losses:
            for resources, memory, compute in job.claims:
                held = found[resources]
                before = held.get(job)
                held[job] = (before[0] + memory, before[1] + compute) if before else (memory, compute)
        return found

    def is_open(
        self, account: PoolAccount, taker: PoolAccount, along_with: Sequence[Job] = (), job: Job | None = None
    ) -> bool:
        """What a pool holds within its guarantee, nobody outside it can take. That holds at every level."""
        for each in account.path:
            if each in taker.path:
                break
            gone = [other.charge for other in along_with if each in other.account.path]
            if each.models:
                if not self._model_rules.is_open(each, taker, gone, job.charge if job else None):
                    return False
            elif each.later.total_ppm - sum([charge.total_ppm for charge in gone]) <= each.secured_ppm:
                return False
        return True

    def within_budgets(self, job: Job, along_with: Sequence[Job] = ()) -> bool:
        if not any(pod.budgets for pod in job.pods) or self._overdue not in (None, job.account):
            return True
        if any(len(pod.budgets) > 1 for pod in job.pods):  # the Eviction API refuses such a pod
            return False
        before = Counter(_budgets(along_with))
        return all(
            before[name] + count <= self._allowed[name] for name, count in Counter(_budgets([job])).items()
        )

    def may_take(self, job: Job, taker: PoolAccount, along_with: Sequence[Job] = ()) -> bool:
        return (
            not job.doom
            and job in self.losses
            and self.is_open(job.account, taker, along_with, job)
            and self.within_budgets(job, along_with)
        )

    def doom(self, job: Job, cause: EvictionCause, taker: str) -> None:
        job.doom, self.has_doomed = (cause, taker), True
        self._book(job, -1)

    def spare(self, job: Job) -> None:
        job.doom = None
        self._book(job, +1)

    def spare_the_needless(self) -> None:
        """A victim for one promise may have freed enough for an earlier one too, whose own can then stay."""
        doomed = [job for job in self._jobs if job.doom and not job.partial] if self.has_doomed else []
        for job in sorted(doomed, key=lambda job: (self.losses[job], job.pods[0].key), reverse=True):
            assert job.doom
            cause, taker = job.doom
            self.spare(job)
            if is_in_the_way(job):
                self.doom(job, cause, taker)

    def _book(self, job: Job, sign: int) -> None:
        self._capacity.book(job.claims, LATER, sign)
        job.account.book(job.charge, job.non_preemptible, LATER, sign)
        for name in _budgets([job]):
            self._allowed[name] += sign


def _budgets(jobs: Iterable[Job]) -> list[str]:
    return [name for job in jobs for pod in job.pods for name in pod.budgets]


def _loss(job: Job, now_ns: int) -> Loss:
    priority, nearly_finished, unsaved_ns = job.pods[0].priority, True, 0
    for pod in job.pods:
        priority = max(priority, pod.priority)
        nearly_finished &= pod.progress >= NEARLY_FINISHED
        unsaved_ns = max(unsaved_ns, now_ns - max(pod.started_ns, pod.checkpoint_ns or 0))
    return priority, nearly_finished, len(job.pods), job.charge.total_ppm * unsaved_ns
