"""What a scenario file says."""

from dataclasses import replace
from typing import Self

from pydantic import Field, model_validator

from fairslice.core.devices.gpus import Sharing
from fairslice.core.errors import quoted
from fairslice.core.pool_specs.spec import HIGHEST_WEIGHT, LOWEST_WEIGHT
from fairslice.core.pools.model import DEFAULT_POOL
from fairslice.core.requests.request import LOWEST_LIMIT
from fairslice.core.shares import Share
from fairslice.core.units import SECOND
from fairslice.files.config_files import Section, Version

SHORTEST_SECONDS, MAX_SECONDS = 0.1, 3600
MAX_TENANTS, MAX_STREAMS = 256, 32


class Requests(Section):
    work_ms: float = Field(default=5, ge=0.01, le=60_000)
    per_second: float | None = Field(default=None, gt=0, le=10_000)  # Poisson; absent: from a trace


class Bursts(Section):
    """Each length varies at random by up to half."""

    work_ms: float = Field(ge=0.01, le=60_000)
    pause_ms: float = Field(ge=0.01, le=60_000)


class Shape(Section):
    """What a kernel takes of a card that it has to itself."""

    width: float = Field(default=1, ge=0.01, le=1)  # of the multiprocessors
    bandwidth: float = Field(default=0, ge=0, le=1)  # of the memory's


class Alternation(Shape):
    every_seconds: float = Field(ge=0.001, le=MAX_SECONDS)


class PoolPlan(Section):
    name: str = Field(min_length=1, max_length=63, coerce_numbers_to_str=True)
    weight: float = Field(default=1, ge=LOWEST_WEIGHT, le=HIGHEST_WEIGHT)


class TenantPlan(Shape):
    name: str = Field(min_length=1, max_length=63, coerce_numbers_to_str=True)
    time_share: float = Field(ge=0, le=1)
    time_limit: float = Field(default=1, ge=LOWEST_LIMIT, le=1)
    weight: float | None = Field(default=None, ge=0.001, le=1000)
    pool: str = Field(default=DEFAULT_POOL, coerce_numbers_to_str=True)
    latency_sensitive: bool = False
    gpus: tuple[int, ...] = Field(default=(0,), min_length=1, max_length=16)  # several: ranks of one job
    processes: int = Field(default=1, ge=1, le=64)
    streams: int = Field(default=1, ge=1, le=MAX_STREAMS)  # of each process
    kernel_us: float = Field(default=1000, ge=1, le=60e6)
    kernel_spread: float = Field(default=0, ge=0, le=1)
    gap_us: float = Field(default=0, ge=0, le=60e6)
    depth: int = Field(default=4000, ge=1)
    requests: Requests | None = None
    bursts: Bursts | None = None
    alternate: Alternation | None = None
    active: tuple[tuple[float, float], ...] | None = None  # spans, in seconds

    def shape_at(self, now_ns: int) -> Shape:
        other = self.alternate
        return other if other and now_ns // (other.every_seconds * SECOND) % 2 else self

    def promise(self, alone: float) -> float:
        """A share of g promises g times a program's own speed. A server's speed is set by its requests."""
        return min(self.time_share, alone) if self.requests else self.time_share * alone

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if not self.name.isprintable():
            raise ValueError("a name must be printable text on one line")
        if self.time_share > self.time_limit:
            raise ValueError("timeShare is above timeLimit: lower the share or raise the limit")
        edges = [edge for span in self.active or () for edge in span]
        if edges != sorted(edges) or not all(0 <= edge <= MAX_SECONDS for edge in edges):
            raise ValueError(f"active must be spans in order, within {MAX_SECONDS} s, like [[0, 2], [5, 8]]")
        rhythms = sum(map(bool, (self.requests, self.bursts, self.gap_us)))
        if rhythms > 1:
            raise ValueError("a tenant takes only one of requests, bursts and gapUs")
        if len(set(self.gpus)) > 1 and (rhythms or self.processes > 1 or self.streams > 1 or self.active):
            raise ValueError(
                "a job on several GPUs takes none of requests, bursts, gapUs, processes, streams and active"
            )
        return self


class Scenario(Section):
    version: Version
    seconds: float = Field(default=10, ge=SHORTEST_SECONDS, le=MAX_SECONDS)
    seed: int = 0
    guests: bool = True
    sharing: Sharing = "turns"
    tenants: tuple[TenantPlan, ...] = Field(min_length=1, max_length=MAX_TENANTS)
    pools: tuple[PoolPlan, ...] = Field(default=(), max_length=MAX_TENANTS)

    def share(self, plan: TenantPlan) -> Share:
        share = Share.of_time(plan.time_share, plan.time_limit, plan.latency_sensitive)
        pool_weight = next((pool.weight for pool in self.pools if pool.name == plan.pool), 1)
        return replace(share, weight=plan.weight or share.weight, pool=plan.pool, pool_weight=pool_weight)

    @model_validator(mode="after")
    def _fits(self) -> Self:
        if len({tenant.name for tenant in self.tenants}) < len(self.tenants):
            raise ValueError("two tenants have the same name")
        pools = [pool.name for pool in self.pools]
        if len(set(pools)) < len(pools):
            raise ValueError("two pools have the same name")
        for tenant in self.tenants:
            if self.sharing != "turns" and len(set(tenant.gpus)) > 1:
                raise ValueError(f"{quoted(tenant.name)} has several GPUs, so `sharing` must be turns")
            if tenant.pool not in (DEFAULT_POOL, *pools):
                raise ValueError(f"there is no pool {quoted(tenant.pool)}: add it under `pools`")
        for gpu in {gpu for tenant in self.tenants for gpu in tenant.gpus}:
            total = sum(tenant.time_share for tenant in self.tenants if gpu in tenant.gpus)
            if total > 1 + 1e-9:
                raise ValueError(f"the time shares on GPU {gpu} add up to {total:g}: they must not exceed 1")
        return self
