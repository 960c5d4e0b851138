"""Puts the controller together, and runs it until it is cancelled."""

import asyncio
import contextlib
import time
from typing import NamedTuple

from prometheus_client import CollectorRegistry, ProcessCollector

from fairslice.controller.certificates import Certificates
from fairslice.controller.cluster_cache import ClusterCache
from fairslice.controller.config import ControllerConfig
from fairslice.controller.decision_applier import DecisionApplier
from fairslice.controller.extender import Extender
from fairslice.controller.leader_election import LeaderElection
from fairslice.controller.metrics import ControllerCollector
from fairslice.controller.pool_views import PoolViewController
from fairslice.controller.pools import PoolController
from fairslice.controller.profiles import ProfileController
from fairslice.controller.resizes import ResizeController
from fairslice.controller.stand_ins import StandInController
from fairslice.controller.stranded_pods import StrandedPods
from fairslice.controller.webhook import Webhook
from fairslice.core.accounting.bills import MAX_LOANS, Loans
from fairslice.core.placement.placer import POLICIES, Placer
from fairslice.core.scheduling.cache import SchedulerCache
from fairslice.kube.api import Api
from fairslice.service.exposition import render
from fairslice.service.serving import Address, serving, status_routes


class Addresses(NamedTuple):
    metrics: Address
    webhook: Address
    extender: Address


class Controller:
    """Every replica follows the cluster and serves the webhooks. Beneath KAI only pods are reviewed."""

    def __init__(self, config: ControllerConfig, api: Api, namespace: str) -> None:
        self._api, self._schedules = api, config.mode == "controller"
        cache = SchedulerCache(Placer(POLICIES[config.policy]()))
        self._profiles = ProfileController(cache, namespace)
        self._cluster = ClusterCache(cache, lambda node: self._profiles.learn_from(node, int(time.time())))
        self._election = LeaderElection(namespace, self._take_over)
        self._pools = PoolController(
            self._cluster, config.pools.settings, Loans(config.scrape_interval_seconds, MAX_LOANS)
        )
        self._extender = Extender(
            api, self._cluster.cache, self._pools, self._may_act, config.gang_zone_label
        )
        self._applier = DecisionApplier(api, self._cluster, self._pools, self._extender)
        self._webhook = Webhook(api, config, self._cluster)
        self._stand_ins = StandInController(api, cache, self._pools, self._extender, self._election, config)
        self._stranded = StrandedPods(api, cache, config)
        self._resizes = ResizeController(api, self._cluster, self._pools)
        self._views = PoolViewController(api, self._cluster, self._pools, config)
        self._certificates = Certificates(api, namespace)
        self._metrics = CollectorRegistry(auto_describe=False)
        parts = self._webhook, self._extender, self._pools, self._applier
        self._metrics.register(ControllerCollector(*parts, self._conditions, self._may_act))
        ProcessCollector(registry=self._metrics)
        self._openstack = None
        if config.openstack:
            from fairslice.controller.openstack.sync import OpenStackSync  # it needs the extra

            self._openstack = OpenStackSync(config.openstack, api, self._cluster, self._may_act)
            self._metrics.register(self._openstack)

    async def run(self, addresses: Addresses) -> None:
        async with contextlib.AsyncExitStack() as servers, asyncio.TaskGroup() as tasks:
            routes = status_routes(self._scrape, self._missing_parts)
            await servers.enter_async_context(serving(routes, addresses.metrics, "--metrics-address"))
            tasks.create_task(self._certificates.run())
            if self._schedules:
                routes = self._extender.routes()
                await servers.enter_async_context(serving(routes, addresses.extender, "--extender-address"))
                tasks.create_task(self._cluster.run(self._api))
                tasks.create_task(self._election.run(self._api))
                tasks.create_task(self._pools.run(self._may_act, self._after_pass))
                tasks.create_task(self._stand_ins.writer.run())
                tasks.create_task(self._stranded.writer.run())
                tasks.create_task(self._extender.claims.writer.run())
                tasks.create_task(self._resizes.writer.run())
                tasks.create_task(self._applier.run())
                tasks.create_task(self._views.run())
                tasks.create_task(self._profiles.run(self._api, self._may_act))
            if self._openstack:
                tasks.create_task(self._openstack.run())
            # A review that knew of no Pool would let a pod through ungated.
            while self._schedules and not self._cluster.knows_pools_and_cards:
                await asyncio.sleep(0.05)
            routes, tls = self._webhook.routes(), self._certificates.context
            await servers.enter_async_context(serving(routes, addresses.webhook, "--webhook-address", tls))

    def _after_pass(self) -> None:
        self._resizes.catch_up(self._may_act())
        self._applier.catch_up(self._may_act())
        self._stand_ins.catch_up(self._may_act())
        self._stranded.catch_up(self._may_act())
        self._extender.claims.catch_up(self._may_act())
        self._views.catch_up(self._may_act())

    def _may_act(self) -> bool:
        return self._election.leads and self._cluster.synced

    def _take_over(self) -> None:
        # Our watch may not yet have brought the last leader's binds and promises.
        self._cluster.pods.refresh()
        self._pools.start_afresh()

    def _conditions(self) -> dict[str, bool]:
        return {"certificate": self._certificates.ready} | (
            {"api_server": self._cluster.synced} if self._schedules else {}
        )

    def _missing_parts(self) -> list[str]:
        """What keeps it from reviewing pods. A view that is a little old does not."""
        parts = {
            "certificate": self._certificates.ready,
            "api_server": not self._schedules or self._cluster.knows_pools_and_cards,
        }
        return [part for part, works in parts.items() if not works]

    async def _scrape(self) -> bytes:
        return render(self._metrics)
