"""The queries of a usage report."""

import json
from collections import defaultdict
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import get_args

from fairslice.core.accounting.bills import GpuItem, Item, Payer
from fairslice.core.chargeback.model import MOMENTS, ContainerKey, ContainerUse, Moment, Observations
from fairslice.prometheus.client import PrometheusClient

WINDOW_S = 300  # of a rate: two samples or more, however seldom Prometheus scrapes


async def observe(
    client: PrometheusClient, start: datetime, end: datetime, matches: Mapping[str, str]
) -> Observations:
    """`matches` has labels that every series must have."""
    queries = _Queries(client, start.timestamp(), end.timestamp(), matches)
    return Observations(
        start,
        end,
        await queries.gpu_hours(),
        await queries.containers(),
        await queries.timeline(),
        list(client.warnings),
    )


class _Queries:
    def __init__(
        self, client: PrometheusClient, start_s: float, end_s: float, matches: Mapping[str, str]
    ) -> None:
        self._client, self._start_s, self._end_s = client, start_s, end_s
        self._selector = ",".join(
            f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in matches.items()
        )
        self._period_s = end_s - start_s

    async def gpu_hours(self) -> dict[Payer, dict[Item, float]]:
        found: dict[Payer, dict[Item, float]] = defaultdict(dict)
        for item in get_args(Item):
            grown = self._growth(f"pool_{item}{'_gpu' * (item in get_args(GpuItem))}_seconds_total")
            for labels, seconds in await self._client.at(
                f"sum by ({','.join(Payer._fields)}) ({grown})", self._end_s
            ):
                found[Payer(*(labels.get(name, "") for name in Payer._fields))][item] = seconds / 3600
        return found

    async def containers(self) -> dict[ContainerKey, ContainerUse]:
        window_s = min(WINDOW_S, self._period_s / 4)
        busy, waiting = (
            self._over("rate", f"container_{name}_seconds_total", window_s) for name in ("gpu", "wait")
        )
        demands = await self._by_container(
            "max", f"max_over_time(({busy} + {waiting})[{_span(self._period_s)}:{_span(window_s)}])"
        )
        limits, shares, peaks, refusals, unenforced = [
            await self._by_container(choice, self._over("max_over_time", name))
            for choice, name in (
                ("min", "container_memory_limit_bytes"),
                ("min", "container_time_share_ratio"),
                ("max", "container_memory_peak_bytes"),
                ("max", "container_memory_refusals_total"),
                ("max", "gpu_unenforced_processes"),
            )
        ]
        return {
            key: ContainerUse(
                limits[key],
                shares[key],
                peaks[key],
                demands.get(key),
                bool(refusals.get(key) or unenforced.get(key)),
            )
            for key in limits.keys() & shares.keys() & peaks.keys()
        }

    async def timeline(self) -> list[Moment]:
        step_s = self._period_s / MOMENTS
        window_s = max(step_s, min(WINDOW_S, self._period_s / 4))
        reserved, used = [
            await self._client.over(
                f"sum({self._over('rate', f'pool_{item}_gpu_seconds_total', window_s)})",
                self._start_s + step_s,
                self._end_s,
                step_s,
            )
            for item in ("reserved", "used")
        ]
        return [
            Moment(at=datetime.fromtimestamp(time_s, UTC), reserved_gpus=gpus, used_gpus=used.get(time_s, 0))
            for time_s, gpus in reserved.items()
        ]

    def _growth(self, name: str) -> str:
        """`increase` guesses at both ends of a series, so it serves only for those that began again at 0.
        For the others this is exact, and periods that follow each other add up."""
        before = (
            f"last_over_time(fairslice_{name}{{{self._selector}}}[{_span(WINDOW_S)}] offset "
            f"{_span(self._period_s)})"
        )
        exact = f"{self._over('last_over_time', name)} - ({before} or {self._over('min_over_time', name)})"
        return (
            f"({exact} unless {self._over('resets', name, self._period_s + WINDOW_S)} > 0) or "
            f"{self._over('increase', name)}"
        )

    def _over(self, function: str, name: str, span_s: float | None = None) -> str:
        return f"{function}(fairslice_{name}{{{self._selector}}}[{_span(span_s or self._period_s)}])"

    async def _by_container(self, choice: str, query: str) -> dict[ContainerKey, float]:
        """Of a workload's pods and GPUs, `choice` takes the `min` or the `max`."""
        same = "namespace,pod,container,gpu"
        workloads = f"max by ({same},workload) ({self._over('max_over_time', 'container_workload_info')})"
        joined = f"{workloads} * on ({same}) group_left () {choice} by ({same}) ({query})"
        found = await self._client.at(
            f"{choice} by ({','.join(ContainerKey._fields)}) ({joined})", self._end_s
        )
        return {
            ContainerKey(*(labels.get(name, "") for name in ContainerKey._fields)): value
            for labels, value in found
        }


def _span(seconds: float) -> str:
    return f"{round(seconds * 1000)}ms"
