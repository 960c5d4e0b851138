"""Follows the cluster, and keeps the scheduler's cache and the policy current."""

import asyncio
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from fairslice.core.pool_specs.policy import PolicyError, PoolPolicy
from fairslice.core.pool_specs.stored import accepted_text, read_stored
from fairslice.core.reports.node_reports import NodeReport
from fairslice.core.scheduling.cache import SchedulerCache
from fairslice.core.scheduling.objects import NodeInfo, PodInfo
from fairslice.kube.api import NAMESPACES, POOLS, Api, Object
from fairslice.kube.informer import Informer
from fairslice.kube.objects import (
    read_budget,
    read_gpu_node,
    read_labels,
    read_node_info,
    read_pod_info,
    read_slice_quota,
)
from fairslice.kube.own_node import GPU_NODES

log = logging.getLogger(__name__)


class ClusterCache:
    def __init__(self, cache: SchedulerCache, on_report: Callable[[str], None] = lambda node: None) -> None:
        self._on_report = on_report
        self.cache = cache
        self.policy = PoolPolicy()
        self.mistakes: list[PolicyError] = []
        # For each Pool that follows Keystone: the reasons and messages of whatever keeps it out of step.
        self.sync_problems: Mapping[str, Sequence[tuple[str, str]]] = {}
        self.awaits_keystone = False  # so that what the last leader wrote of those is the latest word
        self.changed = asyncio.Event()  # in a way that may let a pod start
        self._policy_is_stale = False

        self.pods = Informer("/api/v1/pods", read_pod_info, self._pod_changed)
        self.nodes = Informer("/api/v1/nodes", read_node_info, self._host_changed)
        self.gpu_nodes = Informer(GPU_NODES, read_gpu_node, self._report_changed)
        self.pools = Informer(POOLS, _without_managed_fields, self._pool_changed, self._read_policy)
        self.budgets = Informer("/apis/policy/v1/poddisruptionbudgets", read_budget)
        self.quotas = Informer("/api/v1/resourcequotas", read_slice_quota)
        self.namespaces = Informer(NAMESPACES, read_labels, self._namespace_changed, self._read_policy)
        self._informers: list[Informer[Any]] = [
            self.nodes,
            self.gpu_nodes,
            self.pools,
            self.budgets,
            self.quotas,
            self.namespaces,
            self.pods,
        ]

    @property
    def synced(self) -> bool:
        return all(informer.synced for informer in self._informers)

    @property
    def knows_pools_and_cards(self) -> bool:
        return all(each.has_synced for each in (self.pools, self.gpu_nodes, self.quotas, self.namespaces))

    async def run(self, api: Api) -> None:
        async with asyncio.TaskGroup() as tasks:
            for informer in self._informers:
                tasks.create_task(informer.run(api))

    def _pod_changed(self, old: PodInfo | None, new: PodInfo | None) -> None:
        workload = new or old
        assert workload
        self.cache.set_pod(workload.uid, new)
        if workload.ours or workload.may_use_gpu:
            self.changed.set()

    def _host_changed(self, old: NodeInfo | None, new: NodeInfo | None) -> None:
        host = new or old
        assert host
        self.cache.set_host(host.name, new)
        self.changed.set()

    def _report_changed(
        self, old: tuple[str, NodeReport | None] | None, new: tuple[str, NodeReport | None] | None
    ) -> None:
        named = new or old
        assert named
        cache, name = self.cache, named[0]
        before = cache.nodes.get(name), cache.withheld.get(name)
        cache.set_report(name, new[1] if new else None)
        self._on_report(name)
        if before != (cache.nodes.get(name), cache.withheld.get(name)):
            self.changed.set()

    def _pool_changed(self, old: Object | None, new: Object | None) -> None:
        """Most changes are our own writes of its status."""
        rest = {"status": None, "metadata": None}
        self._policy_is_stale |= not (old and new and old | rest == new | rest)
        if old and new and self.mistakes:
            self._policy_is_stale |= accepted_text(old) != accepted_text(new)

    def _namespace_changed(self, old: object, new: object) -> None:
        self._policy_is_stale |= self.policy.has_selectors

    def _read_policy(self) -> None:
        if not self._policy_is_stale:
            return
        self._policy_is_stale = False
        self.policy, self.mistakes = read_stored(list(self.pools.items.values()))
        if self.policy.has_selectors:
            self.policy = self.policy.among(dict(self.namespaces.items.values()))
        for mistake in self.mistakes:
            log.error("pool %s: %s", mistake.pool, mistake)
        self.changed.set()


def _without_managed_fields(item: Object) -> Object:
    item["metadata"].pop("managedFields", None)
    return item
