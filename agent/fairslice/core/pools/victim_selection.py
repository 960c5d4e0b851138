"""The cheapest victims that free a place on one node."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from fairslice.core.placement.model import NEVER
from fairslice.core.pools.accounts import PoolAccount
from fairslice.core.pools.capacity import FreeResources, NodeCapacity
from fairslice.core.pools.resource_requests import ResourceRequest
from fairslice.core.pools.victims import IDLE_RANK, Loss, Rank, Victims
from fairslice.core.pools.work import Job

# Of a set of victims: the rank of the pool that least deserves to lose, then the loss. Lower is better.
Cost = tuple[Rank, Loss]
_FREE: Cost = (), (0, 0, 0, 0)


class VictimSet(NamedTuple):
    cost: Cost
    victims: list[Job]
    machine: NodeCapacity
    gpus: list[list[FreeResources]]  # for each of the pod's parts


@dataclass
class VictimSelector:
    """It books nothing, and is good until something is booked."""

    victims: Victims
    taker: PoolAccount
    ranks: Mapping[PoolAccount, Rank]  # of the pools that may lose
    barred: Collection[Job]

    def select(self, pod_request: ResourceRequest, machine: NodeCapacity) -> VictimSet | None:
        sets = (self._select_on(pod_request, part) for part in machine.parts_for(pod_request.requests))
        return min(filter(None, sets), key=lambda each: each.cost, default=None)

    def _select_on(self, pod_request: ResourceRequest, machine: NodeCapacity) -> VictimSet | None:
        """Free the cheapest GPUs for each container in turn, and then the host."""
        chosen: list[Job] = []
        taken: dict[FreeResources, tuple[int, int]] = {}
        gpus: list[list[FreeResources]] = [[] for _ in pod_request.requests]
        for index in pod_request.cards.order:
            count, _, slices, time_ppm = pod_request.cards.parts[index]
            options = []
            for gpu in machine.gpus.values():
                memory, compute = taken.get(gpu, (0, 0))
                need = memory + slices[gpu.card], compute + time_ppm[gpu.card]
                if time_ppm[gpu.card] < NEVER and (jobs := self._free(gpu, need, chosen)) is not None:
                    options.append((self.cost(jobs), gpu.later_memory, gpu.cell, gpu, need))
            for *_, gpu, need in sorted(options):
                # Asked anew, since the victims for one GPU may free the next, or use up a budget.
                if len(gpus[index]) < count and (jobs := self._free(gpu, need, chosen)) is not None:
                    chosen += jobs
                    taken[gpu] = need
                    gpus[index].append(gpu)
            if len(gpus[index]) < count:
                return None
        jobs = self._free(machine.host, (pod_request.host_memory_mib, pod_request.cpu_milli), chosen)
        return None if jobs is None else VictimSet(self.cost(chosen + jobs), chosen + jobs, machine, gpus)

    def cost(self, jobs: Sequence[Job]) -> Cost:
        if len(jobs) < 2:
            return self._cost_of(jobs[0]) if jobs else _FREE
        priorities, finishing, pods, lost = zip(*map(self.victims.losses.__getitem__, jobs), strict=True)
        worst = max([self._cost_of(job)[0] for job in jobs])
        return worst, (max(priorities), sum(finishing), sum(pods), sum(lost))

    def cover(
        self, held: Mapping[Job, tuple[int, int]], lack: tuple[int, int], chosen: list[Job]
    ) -> list[Job] | None:
        """Of these jobs, some that hold all that is lacking, none of which could be left out.

        It is the cheapest jobs in turn, or else one job that does it alone, whichever costs less.
        """
        offered = [
            job
            for job in held
            if job.account in self.ranks and not job.doom and job not in chosen and job not in self.barred
        ]
        offered.sort(key=lambda job: (self._cost_of(job), job.pods[0].key))
        several = self._in_turn(offered, held, lack, chosen)
        if several is not None and len(several) == 1:
            return several
        for job in offered:
            memory, compute = held[job]
            if memory >= lack[0] and compute >= lack[1] and self.victims.may_take(job, self.taker, chosen):
                return several if several and self.cost(several) < self._cost_of(job) else [job]
        return several

    def _free(self, resources: FreeResources, need: tuple[int, int], chosen: list[Job]) -> list[Job] | None:
        held = self.victims.by_resources[resources]
        memory, compute = need[0] - resources.later_memory, need[1] - resources.later_compute
        for job in chosen:
            if job in held:
                memory, compute = memory - held[job][0], compute - held[job][1]
        return self.cover(held, (memory, compute), chosen) if memory > 0 or compute > 0 else []

    def _in_turn(
        self,
        offered: Iterable[Job],
        held: Mapping[Job, tuple[int, int]],
        lack: tuple[int, int],
        chosen: list[Job],
    ) -> list[Job] | None:
        memory, compute = lack
        jobs: list[Job] = []
        for job in offered:
            helps = (memory > 0 and held[job][0]) or (compute > 0 and held[job][1])
            if helps and self.victims.may_take(job, self.taker, chosen + jobs):
                jobs.append(job)
                memory, compute = memory - held[job][0], compute - held[job][1]
                if memory <= 0 and compute <= 0:
                    break
        else:
            return None
        for job in jobs[-2::-1]:
            if memory + held[job][0] <= 0 and compute + held[job][1] <= 0:
                jobs.remove(job)
                memory, compute = memory + held[job][0], compute + held[job][1]
        return jobs

    def _cost_of(self, job: Job) -> Cost:
        return IDLE_RANK if job.is_idle else self.ranks[job.account], self.victims.losses[job]
