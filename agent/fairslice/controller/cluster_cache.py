"""Follows the cluster, and keeps the books and the policy current."""

import asyncio
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from fairslice.core.pools.policy import Mistake, Policy
from fairslice.core.pools.stored import accepted_text, read_stored
from fairslice.core.reports.node_reports import Report
from fairslice.core.scheduling.cache import Books
from fairslice.core.scheduling.objects import Host, Workload
from fairslice.kube.api import POOLS, Api, Object
from fairslice.kube.informer import Mirror
from fairslice.kube.objects import read_budget, read_gpu_node, read_host, read_workload
from fairslice.kube.own_node import GPU_NODES

log = logging.getLogger(__name__)


class View:
    def __init__(self, books: Books, on_report: Callable[[str], None] = lambda node: None) -> None:
        self._on_report = on_report
        self.books = books
        self.policy = Policy()
        self.mistakes: list[Mistake] = []
        # For each Pool that follows Keystone: the reasons and messages of whatever keeps it out of step.
        self.sync_problems: Mapping[str, Sequence[tuple[str, str]]] = {}
        self.awaits_keystone = False  # so that what the last leader wrote of those is the latest word
        self.changed = asyncio.Event()  # in a way that may let a pod start
        self._policy_is_stale = False

        self.pods = Mirror("/api/v1/pods", read_workload, self._pod_changed)
        self.nodes = Mirror("/api/v1/nodes", read_host, self._host_changed)
        self.gpu_nodes = Mirror(GPU_NODES, read_gpu_node, self._report_changed)
        self.pools = Mirror(POOLS, _without_managed_fields, self._pool_changed, self._read_policy)
        self.budgets = Mirror("/apis/policy/v1/poddisruptionbudgets", read_budget)
        self._mirrors: list[Mirror[Any]] = [self.nodes, self.gpu_nodes, self.pools, self.budgets, self.pods]

    @property
    def synced(self) -> bool:
        return all(mirror.synced for mirror in self._mirrors)

    @property
    def knows_pools_and_cards(self) -> bool:
        return self.pools.has_synced and self.gpu_nodes.has_synced

    async def run(self, api: Api) -> None:
        async with asyncio.TaskGroup() as tasks:
            for mirror in self._mirrors:
                tasks.create_task(mirror.run(api))

    def _pod_changed(self, old: Workload | None, new: Workload | None) -> None:
        workload = new or old
        assert workload
        self.books.set_pod(workload.uid, new)
        if workload.ours or workload.uses_gpu:
            self.changed.set()

    def _host_changed(self, old: Host | None, new: Host | None) -> None:
        host = new or old
        assert host
        self.books.set_host(host.name, new)
        self.changed.set()

    def _report_changed(
        self, old: tuple[str, Report | None] | None, new: tuple[str, Report | None] | None
    ) -> None:
        named = new or old
        assert named
        books, name = self.books, named[0]
        before = books.nodes.get(name), books.withheld.get(name)
        books.set_report(name, new[1] if new else None)
        self._on_report(name)
        if before != (books.nodes.get(name), books.withheld.get(name)):
            self.changed.set()

    def _pool_changed(self, old: Object | None, new: Object | None) -> None:
        """Most changes are our own writes of its status."""
        rest = {"status": None, "metadata": None}
        self._policy_is_stale |= not (old and new and old | rest == new | rest)
        if old and new and self.mistakes:
            self._policy_is_stale |= accepted_text(old) != accepted_text(new)

    def _read_policy(self) -> None:
        if not self._policy_is_stale:
            return
        self._policy_is_stale = False
        self.policy, self.mistakes = read_stored(list(self.pools.items.values()))
        for mistake in self.mistakes:
            log.error("pool %s: %s", mistake.pool, mistake)
        self.changed.set()


def _without_managed_fields(item: Object) -> Object:
    item["metadata"].pop("managedFields", None)
    return item
