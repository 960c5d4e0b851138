"""Keeps a PoolView in each namespace for each pool that it may use, since a tenant cannot read Pools."""

import asyncio
import functools
import json
import random
import time

from fairslice.controller.cluster_cache import ClusterCache
from fairslice.controller.config import ControllerConfig
from fairslice.controller.pools import PoolController
from fairslice.core.reports.pool_views import PoolView
from fairslice.core.scheduling.openings import free_room, view_of
from fairslice.kube.api import GROUP_VERSION, Api
from fairslice.kube.informer import Informer
from fairslice.kube.queries import pool_views_path, read_pool_view
from fairslice.kube.writer import RateLimitedWriter, Wanted

INTERVAL_S = 2.0


class PoolViewController:
    def __init__(
        self, api: Api, cluster: ClusterCache, pools: PoolController, config: ControllerConfig
    ) -> None:
        self._api, self._cluster, self._pools = api, cluster, pools
        self._usual_pod = json.dumps(
            {"nodeSelector": {}, "terms": [], "tolerations": config.added_tolerations}
        )
        self._views = Informer(pool_views_path(None), read_pool_view)
        self._writer = RateLimitedWriter(2, 0.2)
        self._due_s = 0.0

    async def run(self) -> None:
        await asyncio.gather(self._views.run(self._api), self._writer.run())

    def catch_up(self, may_act: bool) -> None:
        if not (may_act and self._pools.has_decided and self._views.synced):
            self._writer.want(())
        elif time.monotonic() >= self._due_s:
            self._due_s = time.monotonic() + INTERVAL_S
            # In no fixed order, since the end of the list might never be reached.
            writes = list(self._writes())
            self._writer.want(random.sample(writes, len(writes)))

    def _writes(self) -> Wanted:
        present = {(namespace, pool): view for namespace, pool, view in self._views.items.values()}
        wanted = self._wanted(set(present)) if self._cluster.policy else {}
        for namespace, pool in present.keys() - wanted.keys():
            path = f"{pool_views_path(namespace)}/{pool}"
            yield (namespace, pool), None, functools.partial(self._api.delete, path)
        for key, view in wanted.items():
            if present.get(key) != view:
                yield key, view, functools.partial(self._write, *key, view, key in present)

    def _wanted(self, present: set[tuple[str, str]]) -> dict[tuple[str, str], PoolView]:
        """A namespace that no pool names gets one with its first GPU pod, and keeps it."""
        policy, snapshots, ledger = (
            self._cluster.policy,
            self._pools.snapshots,
            self._cluster.cache.placer.cluster,
        )
        namespaces = {each for pool in policy.pools.values() for each in pool.namespaces}
        namespaces.update(namespace for namespace, _ in (*snapshots.namespaces, *present))
        room = free_room(ledger, ledger.columns(snapshots.allowed_nodes(self._usual_pod)))
        views = {pool: view_of(status, room) for pool, status in self._pools.decisions.statuses.items()}
        return {
            (namespace, pool): views[pool]
            for namespace, _ in self._cluster.namespaces.items.values()
            if namespace in namespaces
            for pool in policy.pools_for(namespace)
            if pool in views
        }

    async def _write(self, namespace: str, pool: str, view: PoolView, exists: bool) -> None:
        body = {"status": view.model_dump(mode="json", by_alias=True)}
        if exists:
            await self._api.patch(f"{pool_views_path(namespace)}/{pool}", body)
        else:
            head = {"apiVersion": GROUP_VERSION, "kind": "PoolView", "metadata": {"name": pool}}
            await self._api.create(pool_views_path(namespace), head | body)
