"""Runs each part by itself, while this replica leads: one service that is down holds up no other."""

import asyncio
import contextlib
import functools
import logging
from collections.abc import Awaitable, Callable, Iterator

from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from fairslice.controller.cluster_cache import ClusterCache
from fairslice.controller.config import OpenStackConfig
from fairslice.controller.openstack import metrics
from fairslice.controller.openstack.entitlements import EntitlementSync, read_tie
from fairslice.controller.openstack.machines import MachineSync
from fairslice.core.openstack.consumption import providers
from fairslice.core.openstack.entitlements import PROJECT
from fairslice.kube.api import NAMESPACES, Api, ApiError
from fairslice.kube.informer import Informer
from fairslice.openstack.placement import Tree
from fairslice.openstack.service import IRONIC, KEYSTONE, NOVA, PLACEMENT, CloudError, Kind, Service

log = logging.getLogger(__name__)

LOOK_AGAIN_S = 0.5

Part = Callable[[], Awaitable[list[str]]]  # one round, which returns what is wrong


class OpenStackSync(Collector):
    def __init__(
        self, config: OpenStackConfig, api: Api, cluster: ClusterCache, leads: Callable[[], bool]
    ) -> None:
        self._config, self._api, self._cluster, self._leads = config, api, cluster, leads
        self._ties_changed = asyncio.Event()
        self._ties = Informer(
            NAMESPACES, read_tie, lambda *_: self._ties_changed.set(), labelSelector=PROJECT
        )
        self._problems: dict[str, list[str]] = {}  # by part, of its last round

    @property
    def _projects(self) -> dict[str, str]:
        return {namespace: project for namespace, project in self._ties.items.values() if project}

    def _may_act(self) -> bool:
        # With half a list of namespaces, it would delete Pools.
        return self._leads() and self._ties.synced

    async def run(self) -> None:
        parts = dict(self._parts())
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._ties.run(self._api))
            while True:
                self._cluster.awaits_keystone = bool(self._config.clouds.keystone)
                while not self._may_act():
                    await asyncio.sleep(LOOK_AGAIN_S)
                running = [tasks.create_task(self._repeat(name, part)) for name, part in parts.items()]
                while self._may_act():
                    await asyncio.sleep(LOOK_AGAIN_S)
                for task in running:
                    task.cancel()
                self._problems = {}

    def _parts(self) -> Iterator[tuple[str, Part]]:
        config, clouds, api, cluster = self._config, self._config.clouds, self._api, self._cluster

        def connector(kind: Kind, cloud: str | None) -> Callable[[], Service] | None:
            return functools.partial(Service, kind, config.clouds_file, cloud) if cloud else None

        if keystone := connector(KEYSTONE, clouds.keystone):
            entitlements = EntitlementSync(api, cluster, keystone, config.service)
            yield "entitlements", lambda: entitlements.sync(self._projects)
        if (placement := connector(PLACEMENT, clouds.placement)) and config.cluster:
            yield "consumption", functools.partial(self._publish, placement, Tree(config.cluster))
        if clouds.nova or clouds.ironic:
            sources = connector(NOVA, clouds.nova), connector(IRONIC, clouds.ironic)
            yield "machines", MachineSync(api, cluster.cache, *sources, config.gpu_aliases).sync

    async def _publish(self, connect: Callable[[], Service], tree: Tree) -> list[str]:
        async with connect() as placement:
            await tree.publish(placement, providers(self._cluster.cache, self._projects))
        return []

    async def _repeat(self, name: str, part: Part) -> None:
        # Until a new namespace has its Pool it is in the default one, so that does not wait for the interval.
        wake = self._ties_changed if name == "entitlements" else asyncio.Event()
        while True:
            wake.clear()
            try:
                problems = list(dict.fromkeys(await part()))
            except (CloudError, ApiError) as error:
                problems = [str(error)]
            except Exception as error:  # whatever a cloud answers, pods must still be scheduled
                log.exception("OpenStack, %s: a round failed", name)
                problems = [repr(error)]
            if problems != self._problems.get(name):
                level = logging.WARNING if problems else logging.INFO
                log.log(level, "OpenStack, %s: %s", name, "; ".join(problems[:5]) or "in step")
            self._problems[name] = problems
            await asyncio.sleep(LOOK_AGAIN_S)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(self._config.interval_seconds - LOOK_AGAIN_S):
                    await wake.wait()

    def collect(self) -> Iterator[Metric]:
        reports = self._cluster.cache.reports if self._leads() else {}
        yield from metrics.NAMESPACES.collect(dict.fromkeys(self._projects.items()))
        yield from metrics.PARTS.collect({(part,): each for part, each in self._problems.items()})
        yield from metrics.MACHINES.collect({(node,): r.machine for node, r in reports.items() if r.machine})
