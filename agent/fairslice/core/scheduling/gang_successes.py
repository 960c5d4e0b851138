"""Remembers the members of running gangs that have Succeeded, after their pods are deleted.

Every replica counts them from its watch. The leader writes the count in the other members' plans, where a
replica that starts later finds it.
"""

from collections import defaultdict

from fairslice.core.allocation.plans import PodPlan
from fairslice.core.requests.request import GANG
from fairslice.core.scheduling.objects import PodInfo


class GangSuccesses:
    def __init__(self) -> None:
        self.deleted: dict[str, int] = {}  # by gang, with its namespace
        self._running: dict[str, set[str]] = defaultdict(set)
        self._gang_of: dict[str, str] = {}

    def runs(self, workload: PodInfo, plan: PodPlan | None) -> None:
        if plan and plan.gang:
            self._gang_of[workload.uid] = gang = f"{workload.pod.namespace}/{plan.gang}"
            self._running[gang].add(workload.uid)
            self.deleted[gang] = max(self.deleted.get(gang, 0), plan.gang_succeeded or 0)

    def stopped(self, uid: str) -> None:
        if gang := self._gang_of.pop(uid, None):
            self._running[gang].discard(uid)
            if not self._running[gang]:
                del self._running[gang], self.deleted[gang]

    def was_deleted(self, workload: PodInfo) -> None:
        gang = f"{workload.pod.namespace}/{workload.pod.labels.get(GANG)}"
        if workload.succeeded and gang in self.deleted:
            self.deleted[gang] += 1
