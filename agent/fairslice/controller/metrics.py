"""The controller's metrics, read at scrape time. Only the leader has the pools' statuses."""

import math
import time
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from fairslice.controller.decision_applier import DecisionApplier
from fairslice.controller.extender import Extender
from fairslice.controller.pools import PoolController
from fairslice.controller.webhook import Webhook
from fairslice.core.accounting.bills import Item, Payer
from fairslice.core.pools.model import PoolStatus
from fairslice.service.exposition import Row, Table


class ControllerState(NamedTuple):
    conditions: Mapping[str, bool]
    leads: bool
    pass_s: float
    binds: Mapping[bool, int]  # by whether they succeeded


# fmt: off
POOLS = Table[PoolStatus]("fairslice_pool_", ["pool"], [
    Row("guarantee_gpus", "What it can hold that nobody can take.", lambda p: p.guarantee_gpus),
    Row("maximum_gpus", "The cap on all its work. Absent if it has none.",
        lambda p: p.maximum_gpus if math.isfinite(p.maximum_gpus) else None),
    Row("fair_share_gpus", "What it is due, given what every pool wants.", lambda p: p.fair_share_gpus),
    Row("in_use_gpus", "What its pods have reserved.", lambda p: p.in_use_gpus),
    Row("borrowed_gpus", "The part of that above its guarantee.", lambda p: p.borrowed_gpus),
    Row("measured_gpus", "GPUs that its pods keep busy.", lambda p: p.measured_gpus),
    Row("waiting_pods", "Pods in its queue.", lambda p: p.waiting),
    Row("model_guarantee_gpus", "The part of its guarantee that is for one model.",
        lambda p: {model: each.guarantee_gpus for model, each in p.models.items()}, by="model"),
    Row("model_maximum_gpus", "Its cap on that model, if it has one.",
        lambda p: {m: each.maximum_gpus for m, each in p.models.items() if math.isfinite(each.maximum_gpus)},
        by="model"),
    Row("model_in_use_gpus", "What its pods have reserved of that model.",
        lambda p: {model: each.in_use_gpus for model, each in p.models.items()}, by="model"),
])

EVICTIONS = Table[int]("fairslice_pool_", ["pool"], [
    Row("evictions_total", "Its own pods that were evicted.", int),
])

BILLS = Table[Mapping[Item, float]]("fairslice_pool_", Payer._fields, [
    Row("borrowed_gpu_seconds_total", "Reserved time above the pool's guarantee. From the controller.",
        lambda bill: bill["borrowed"]),
])

CONTROLLER = Table[ControllerState]("fairslice_controller_", [], [
    Row("up", "1 if this part works: certificate or api_server.", lambda c: c.conditions, by="part"),
    Row("leader", "1 on the replica that decides. Beneath KAI none does.", lambda c: c.leads),
    Row("pass_seconds", "How long the last pass over the pools took.", lambda c: c.pass_s),
    Row("binds_total", "Binds that the scheduler asked for: bound or refused.",
        lambda c: {"bound": c.binds[True], "refused": c.binds[False]}, by="result"),
])

REVIEWS = Table[int]("fairslice_controller_", ["resource", "result"], [
    Row("reviews_total", "Admission reviews: allowed or refused.", int),
])
# fmt: on


class ControllerCollector(Collector):
    def __init__(
        self,
        webhook: Webhook,
        extender: Extender,
        pools: PoolController,
        applier: DecisionApplier,
        conditions: Callable[[], Mapping[str, bool]],
        leads: Callable[[], bool],
    ) -> None:
        self._webhook, self._extender, self._pools, self._applier = webhook, extender, pools, applier
        self._conditions, self._leads = conditions, leads

    def collect(self) -> Iterator[Metric]:
        pools, leads = self._pools, self._leads()
        statuses = pools.decisions.statuses if leads else {}
        yield from POOLS.collect({(pool,): pool_status for pool, pool_status in statuses.items()})
        yield from EVICTIONS.collect({(pool,): self._applier.evictions[pool] for pool in statuses})
        yield from BILLS.collect(pools.loans.show(time.monotonic()))
        state = ControllerState(self._conditions(), leads, pools.pass_s, self._extender.binds)
        yield from CONTROLLER.collect({(): state})
        yield from REVIEWS.collect(
            {
                (resource, "allowed" if allowed else "refused"): count
                for (resource, allowed), count in self._webhook.reviews.items()
            }
        )
