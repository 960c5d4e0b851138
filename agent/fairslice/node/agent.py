"""Puts the agent together, serves its HTTP endpoints, and runs it until it is cancelled."""

import asyncio
import contextlib
import gc
import socket
from collections.abc import Coroutine, Iterator
from typing import TYPE_CHECKING, Any

from aiohttp import web
from prometheus_client import CollectorRegistry, ProcessCollector

from fairslice.core.devices.maintenance import Maintenance, is_upgrading_driver
from fairslice.core.errors import InputError
from fairslice.core.reports.pod_reports import AgentReport
from fairslice.core.tenants.violations import WarningEvent
from fairslice.gpu.driver_files import DriverMismatchError
from fairslice.node.config import AgentConfig
from fairslice.node.devices.inventory import Inventory
from fairslice.node.elastic.manager import MemoryManager
from fairslice.node.frontends.standalone import StandaloneFrontend
from fairslice.node.kubernetes_frontend import KubernetesFrontend
from fairslice.node.monitors.enforcement import EnforcementMonitor
from fairslice.node.monitors.gpu_faults import GpuFaultMonitor
from fairslice.node.mps.monitor import MpsMonitor
from fairslice.node.mps.supervisor import MpsSupervisor
from fairslice.node.reporting.metrics import NodeCollector
from fairslice.node.reporting.report_builder import ReportBuilder
from fairslice.node.state.clock import Clock
from fairslice.node.state.records import UsageRecord
from fairslice.node.state.store import Store
from fairslice.node.tenants.frontend import Frontend, PodSource
from fairslice.node.tenants.table import TenantTable
from fairslice.node.tenants.usage_collector import UsageCollector
from fairslice.service.exposition import render
from fairslice.service.serving import Address, serving, status_routes

if TYPE_CHECKING:
    from fairslice.kube.own_node import OwnNode

# Quotas and turns hold without these, so they do not decide readiness.
DISPENSABLE = ("api_server", "nvml", "disk", "mps")


class Agent:
    def __init__(
        self,
        config: AgentConfig,
        store: Store,
        pods: PodSource | None,
        node: "OwnNode | None" = None,
        external_mps: bool = False,
    ) -> None:
        """With no source of pods the agent is standalone."""
        stored = store.read(UsageRecord) or UsageRecord(version=1, totals=[])
        self._store = store
        self._inventory = inventory = Inventory(config, store)
        self._table = table = TenantTable(store, inventory, Clock.resume(stored.clock, store.boot_id), config)
        self._usage = usage = UsageCollector(table, store, inventory, stored, config)
        self._memory = memory = MemoryManager(table, usage, inventory, store, config, pods)
        self._frontend: Frontend = (
            KubernetesFrontend(table, usage, inventory, store, config, pods, node)
            if pods
            else StandaloneFrontend(table, usage, inventory, store, memory)
        )
        self._follows_upgrades = config.follow_driver_upgrades
        self._keeps_busy_node = config.keep_busy_node and config.mode != "kai"
        self._has_let_go = False
        self._gpu_faults = GpuFaultMonitor(table, inventory, store, self._frontend, config)
        self._mps = MpsMonitor(table, inventory, store, self._frontend, config)
        self._mps_supervisor = (
            MpsSupervisor(store.state_dir) if self._mps.in_use and not external_mps else None
        )
        self._told_mistake = ""
        self._pods, self._node, self._config_drive = pods, node, config.config_drive
        self._report_builder = ReportBuilder(
            table,
            usage,
            inventory,
            memory,
            node.name if node else socket.gethostname(),
            config.mode if pods else "standalone",
            config.api if pods else "",
        )
        self._enforcement = EnforcementMonitor(table, usage, inventory, store, self._frontend, config)
        self._metrics = CollectorRegistry(auto_describe=False)
        self._metrics.register(NodeCollector(table, usage, inventory, memory, self._conditions))
        ProcessCollector(registry=self._metrics)

    def _conditions(self) -> dict[str, bool]:
        inventory = self._inventory
        is_idle = bool(self._pods) and inventory.is_idle
        works = bool(inventory.cards) and not (inventory.driver.problem or inventory.injection.problem)
        has_gpus = inventory.driver.released or is_idle or works
        return (
            {
                "arbiter": self._table.arbiter.ready,
                "gpus": inventory.settled.is_set() and has_gpus and self._mps.settled,
                "nvml": inventory.answering or is_idle,
                "disk": not self._store.disk.problem,
            }
            | self._frontend.conditions()
            | self._mps.conditions()
        )

    def missing_parts(self) -> list[str]:
        """What keeps it from enforcing."""
        return [part for part, works in self._conditions().items() if not works and part not in DISPENSABLE]

    def _on_sample(self) -> None:
        inventory = self._inventory
        mismatched = isinstance(inventory.driver.problem, DriverMismatchError)
        self._has_let_go |= inventory.driver.released
        # NVIDIA's runtime puts NVML into a container when it makes it.
        has_own_nvml = bool(self._pods) and not inventory.driver.files
        # If the two have differed since the agent began, a new container would be no better.
        if mismatched and has_own_nvml and (inventory.driver_version or self._has_let_go):
            raise InputError(
                "the driver has changed version: the agent ends, to get a container with the new NVML"
            )
        if self._pods and inventory.is_idle:
            return
        self._gpu_faults.review()
        self._mps.review()
        self._memory.on_sample()
        self._enforcement.sampled.set()

    def _on_node_changed(self) -> None:
        if self._node and (facts := self._node.facts):
            upgrading = self._follows_upgrades and is_upgrading_driver(facts.labels, facts.unschedulable)
            try:
                self._inventory.maintain(Maintenance.parse(facts.annotations).with_upgrade(upgrading))
                self._told_mistake = ""
            except InputError as error:
                if str(error) != self._told_mistake:
                    self._told_mistake = str(error)
                    message = f"{error}. Until then the last good annotations hold"
                    self._frontend.warn(None, WarningEvent("InvalidGPUSettings", message))

    async def run(self, address: Address | None) -> None:
        async with contextlib.AsyncExitStack() as stack:
            if self._mps_supervisor:
                stack.callback(self._mps_supervisor.close)
            if address:
                routes = [*status_routes(self._scrape, self.missing_parts), web.get("/report", self._report)]
                await stack.enter_async_context(serving(routes, address, "--metrics-address"))
            tasks = await stack.enter_async_context(asyncio.TaskGroup())
            for part in self._parts():
                tasks.create_task(part)
            # Or each full collection would go through all that was imported, while Allocate waits.
            gc.freeze()
            try:
                await asyncio.Future()
            finally:  # the parts still run here
                await self._usage.close()

    def _parts(self) -> Iterator[Coroutine[Any, Any, None]]:
        yield from (self._table.arbiter.run(), self._store.disk.run(), self._usage.run())
        yield from (self._table.run(self._frontend.warn), self._memory.run(self._frontend))
        yield self._inventory.run(self._on_sample, self._frontend.on_offer_changed)
        yield from (self._frontend.run(), self._enforcement.run(), self._report_builder.run())
        if self._mps_supervisor:
            yield self._mps_supervisor.run()
        if self._node and self._pods:
            from fairslice.node.reporting import (
                config_drive,
                reporter,  # they load the Kubernetes client
            )

            yield self._node.run(self._on_node_changed)
            yield reporter.report_node(self._report_builder, self._inventory, self._node)
            yield reporter.report_pods(self._report_builder, self._pods, self._node)
            yield reporter.keep_busy_node(self._table, self._node, self._keeps_busy_node)
            if self._config_drive:
                yield config_drive.announce(self._config_drive, self._node)

    async def _report(self, request: web.Request) -> web.Response:
        builder = self._report_builder
        report = AgentReport(node=builder.node_name, status=builder.node(), pods=tuple(builder.pods()))
        return web.json_response(text=report.model_dump_json(exclude_none=True))

    async def _scrape(self) -> bytes:
        await self._usage.collect()
        body = render(self._metrics)
        await self._usage.flush()
        return body
