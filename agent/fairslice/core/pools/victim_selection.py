"""The cheapest victims that free a place on one node."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from fairslice.core.pools.accounts import Account
from fairslice.core.pools.capacity import Machine, Space
from fairslice.core.pools.resource_requests import NEVER, Ask
from fairslice.core.pools.victims import Loss, Rank, Victims
from fairslice.core.pools.work import Job

# Of a set of victims: the rank of the pool that least deserves to lose, then the loss. Lower is better.
Cost = tuple[Rank, Loss]
_FREE: Cost = (), (0, 0, 0, 0)


class Clearing(NamedTuple):
    cost: Cost
    victims: list[Job]
    machine: Machine
    gpus: list[list[Space]]  # for each of the pod's parts


@dataclass
class Clearer:
    """It books nothing, and is good until something is booked."""

    victims: Victims
    taker: Account
    ranks: Mapping[Account, Rank]  # of the pools that may lose
    barred: Collection[Job]

    def clear(self, ask: Ask, machine: Machine) -> Clearing | None:
        """Free the cheapest GPUs for each container in turn, and then the host."""
        chosen: list[Job] = []
        taken: dict[Space, tuple[int, int]] = {}
        gpus: list[list[Space]] = [[] for _ in ask.requests]
        for index in ask.cards.order:
            count, slices, time_ppm = ask.cards.parts[index]
            options = []
            for gpu in machine.gpus.values():
                memory, compute = taken.get(gpu, (0, 0))
                need = memory + slices, compute + time_ppm[gpu.card]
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
        jobs = self._free(machine.host, (ask.host_memory_mib, ask.cpu_milli), chosen)
        return None if jobs is None else Clearing(self.cost(chosen + jobs), chosen + jobs, machine, gpus)

    def cost(self, jobs: Sequence[Job]) -> Cost:
        if len(jobs) < 2:
            return self._cost_of(jobs[0]) if jobs else _FREE
        priorities, finishing, pods, lost = zip(*map(self.victims.losses.__getitem__, jobs), strict=True)
        worst = max([self.ranks[job.account] for job in jobs])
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
        offered.sort(key=self._cost_of)
        several = self._in_turn(offered, held, lack, chosen)
        if several is not None and len(several) == 1:
            return several
        for job in offered:
            memory, compute = held[job]
            if memory >= lack[0] and compute >= lack[1] and self.victims.may_take(job, self.taker, chosen):
                return several if several and self.cost(several) < self._cost_of(job) else [job]
        return several

    def _free(self, space: Space, need: tuple[int, int], chosen: list[Job]) -> list[Job] | None:
        held = self.victims.by_space[space]
        memory, compute = need[0] - space.later_memory, need[1] - space.later_compute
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
        return self.ranks[job.account], self.victims.losses[job]
