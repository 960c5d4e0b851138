"""What became of each pool in a run. A parent's figures include those of the pools below it."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from fairslice.core.pools.model import PoolLimits


class Moment(NamedTuple):
    """How things stand from one time until the next, by pool."""

    at_s: float
    guarantee_gpus: Mapping[str, float]
    fair_share_gpus: Mapping[str, float]
    in_use_gpus: Mapping[str, float]
    busy_gpus: Mapping[str, float]
    waiting_jobs: Mapping[str, float]


@dataclass
class Record:
    pools: Mapping[str, PoolLimits]
    capacity_gpus: int
    seconds: float
    moments: list[Moment] = field(default_factory=list)
    # By a job's own pool.
    waits_s: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))  # until it first ran
    evictions_s: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))  # when each was
    lost_gpu_seconds: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    finished: Counter[str] = field(default_factory=Counter)

    def lineage(self, pool: str | None) -> list[str]:
        return [pool, *self.lineage(self.pools[pool].parent)] if pool else []

    def with_parents(self, by_own_pool: Mapping[str, float]) -> dict[str, float]:
        sums: dict[str, float] = defaultdict(float)
        for own, amount in by_own_pool.items():
            for pool in self.lineage(own):
                sums[pool] += amount
        return sums

    def series(self, figure: str, pool: str) -> list[float]:
        return [getattr(moment, figure).get(pool, 0) for moment in self.moments]

    def report(self) -> dict[str, Any]:
        spans_s = np.diff([*(moment.at_s for moment in self.moments), self.seconds])

        def mean(figure: str, pool: str) -> float:
            return round(float(spans_s @ self.series(figure, pool)) / self.seconds, 3)

        pools: list[dict[str, Any]] = []
        for name, terms in self.pools.items():
            below = [own for own in self.pools if name in self.lineage(own)]
            waits_s = [wait_s for own in below for wait_s in self.waits_s[own]]
            median_s, p95_s = np.percentile(waits_s, [50, 95]).round(1).tolist() if waits_s else (None, None)
            means = ("guarantee_gpus", "fair_share_gpus", "in_use_gpus", "busy_gpus")
            pools.append(
                {"name": name, "parent": terms.parent}
                | {figure: mean(figure, name) for figure in means}
                | {
                    "peak_gpus": round(max(self.series("in_use_gpus", name)), 3),
                    "jobs_started": len(waits_s),
                    "jobs_finished": sum(self.finished[own] for own in below),
                    "jobs_waiting_at_end": round(self.series("waiting_jobs", name)[-1]),
                    "median_wait_seconds": median_s,
                    "p95_wait_seconds": p95_s,
                    "evictions": sum(len(self.evictions_s[own]) for own in below),
                    "lost_gpu_hours": round(sum(self.lost_gpu_seconds[own] for own in below) / 3600, 3),
                }
            )
        in_use_gpus = sum(pool["in_use_gpus"] for pool in pools if not pool["parent"])
        return {
            "source": "model",
            "gpus": self.capacity_gpus,
            "hours": round(self.seconds / 3600, 3),
            "allocated_percent": round(100 * in_use_gpus / self.capacity_gpus, 2),
            "fairness": _jain(pools),
            "pools": pools,
        }


def _jain(pools: list[dict[str, Any]]) -> float | None:
    """Jain's index of use over fair share, among pools with no children: 1 if all got the same part of it."""
    parents = {pool["parent"] for pool in pools}
    leaves = [pool for pool in pools if pool["name"] not in parents and pool["fair_share_gpus"]]
    parts = np.array([pool["in_use_gpus"] / pool["fair_share_gpus"] for pool in leaves])
    return round(float(parts.sum() ** 2 / (len(parts) * parts @ parts)), 4) if parts.any() else None
