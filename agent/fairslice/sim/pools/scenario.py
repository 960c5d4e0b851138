"""What a scenario file says, and the jobs that follow from it."""

import functools
import math
import random
from collections.abc import Collection, Iterator, Sequence
from datetime import UTC, datetime
from typing import Self

from pydantic import Field, model_validator

from fairslice.controller.config import PoolsConfig
from fairslice.core.errors import InputError, quoted
from fairslice.core.placement.model import WHOLE_MILLI, Node, Request
from fairslice.core.requests.request import suggest
from fairslice.files.config_files import Section, Version
from fairslice.sim.placement.trace import MAX_GPUS_PER_NODE, MAX_NODES
from fairslice.sim.pools.jobs import (
    LOW_PRIORITY,
    MAX_GANG_SIZE,
    MAX_HOURS,
    MAX_PODS,
    Flood,
    Job,
    Play,
)

_A_MONDAY = datetime(2024, 1, 1, tzinfo=UTC)
_MAX_WORKLOADS = 1000
_MAX_BACKLOG_PODS = 2000


class Workload(Section):
    pool: str = Field(coerce_numbers_to_str=True)
    priority: int = LOW_PRIORITY
    gpus: float = Field(default=1, ge=1 / WHOLE_MILLI, le=MAX_GPUS_PER_NODE)  # of each pod
    pods: int = Field(default=1, ge=1, le=MAX_GANG_SIZE)
    minutes: float = Field(default=60, ge=0.1, le=MAX_HOURS * 60)
    spread: float = Field(default=0.5, ge=0, le=1)  # each job's length is within this part of `minutes`
    busy: float = Field(default=1, ge=0, le=1)
    checkpoint_minutes: float | None = Field(default=None, ge=0.1, le=MAX_HOURS * 60)
    # With neither `count` nor `perHour`, it submits without end.
    count: int | None = Field(default=None, ge=1, le=MAX_PODS)
    per_hour: float | None = Field(default=None, gt=0, le=MAX_PODS)
    from_hour: float = Field(default=0, ge=0, le=MAX_HOURS)
    until_hour: float = Field(default=MAX_HOURS, ge=0, le=MAX_HOURS)

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if self.gpus > 1 and self.gpus % 1:
            raise ValueError(f"gpus is {self.gpus:g}: write a part of one GPU, or a whole number")
        if self.count and self.per_hour:
            raise ValueError("count and perHour are both given: keep one")
        if self.until_hour <= self.from_hour:
            raise ValueError("untilHour is not after fromHour: raise it")
        return self

    def job_at(self, draw: random.Random, submitted_s: float) -> Job:
        # Rounded down, so that 1/n fits n times.
        slices = math.floor(min(self.gpus, 1) * WHOLE_MILLI + 1e-6)
        work_s = self.minutes * 60 * draw.uniform(1 - self.spread, 1 + self.spread)
        checkpoint_s = self.checkpoint_minutes and self.checkpoint_minutes * 60
        request = Request(gpus=math.ceil(self.gpus), slices=slices)
        return Job(self.pool, self.priority, request, self.pods, submitted_s, work_s, self.busy, checkpoint_s)

    def arrivals_s(self, draw: random.Random, end_s: float) -> Iterator[float]:
        at_s = self.from_hour * 3600
        yield from [at_s] * (self.count or 0)
        end_s = min(end_s, self.until_hour * 3600)
        while self.per_hour and (at_s := at_s + draw.expovariate(self.per_hour / 3600)) < end_s:
            yield at_s


class Scenario(Section):
    version: Version
    nodes: int | None = Field(default=None, ge=1, le=MAX_NODES)
    gpus_per_node: int = Field(default=8, ge=1, le=MAX_GPUS_PER_NODE)
    hours: float | None = Field(default=None, ge=0.01, le=MAX_HOURS)
    start: datetime = _A_MONDAY
    seed: int = 0
    settings: PoolsConfig = PoolsConfig()
    workloads: tuple[Workload, ...] = Field(default=(), max_length=_MAX_WORKLOADS)

    @model_validator(mode="after")
    def _starts_in_our_time(self) -> Self:
        if not 2000 <= self.start.year <= 2200:
            raise ValueError(f"start is in the year {self.start.year}: write it like 2026-01-05T08:00:00Z")
        return self

    def play(self, pools: Collection[str], nodes: Sequence[Node], hours: float) -> Play:
        capacity_gpus, end_s = sum(len(node.gpus) for node in nodes), hours * 3600
        jobs, floods, pods = [], [], 0
        for index, workload in enumerate(self.workloads):
            if workload.pool not in pools:
                hint = suggest(workload.pool, list(pools)[:200])
                raise InputError(f"workloads.{index}.pool: the policy has no {quoted(workload.pool)}; {hint}")
            # A generator for each, so that a change to one workload leaves the others' jobs as they were.
            draw = random.Random(f"{self.seed}/{index}")
            job_at = functools.partial(workload.job_at, draw)
            if not (workload.count or workload.per_hour):
                backlog = math.ceil(min(capacity_gpus / workload.gpus, _MAX_BACKLOG_PODS) / workload.pods)
                floods.append(Flood(workload.from_hour * 3600, workload.until_hour * 3600, backlog, job_at))
                pods += backlog * workload.pods
            for at_s in workload.arrivals_s(draw, end_s):
                jobs.append(job_at(at_s))
                if (pods := pods + workload.pods) > MAX_PODS:
                    break
            if pods > MAX_PODS:
                raise InputError(f"the workloads make more than {MAX_PODS:,} pods: lower count or perHour")
        start = self.start if self.start.tzinfo else self.start.replace(tzinfo=UTC)
        return Play(nodes, jobs, end_s, floods, start, self.settings.settings)
