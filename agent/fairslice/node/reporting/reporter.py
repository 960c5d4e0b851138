"""Keeps the node's GPUNode, its labels and its pods' GPUPods current."""

import asyncio
import logging
import random
import time

from fairslice.core.reports import node_reports
from fairslice.core.reports.node_reports import NodeReport
from fairslice.core.reports.pod_reports import Backlog
from fairslice.kube.api import ApiError
from fairslice.kube.informer import backoff_s
from fairslice.kube.own_node import OwnNode
from fairslice.node.devices.inventory import Inventory
from fairslice.node.reporting.report_builder import ReportBuilder
from fairslice.node.tenants.frontend import PodSource
from fairslice.node.tenants.table import TenantTable

log = logging.getLogger(__name__)

WARNING_INTERVAL_S = 600.0
# Making a full node's reports would be most of what an idle agent does.
CALM_INTERVAL_S = 20.0


async def _pause(builder: ReportBuilder) -> None:
    until_s = time.monotonic() + CALM_INTERVAL_S
    while True:
        # Jitter keeps a cluster's agents, which start together, from writing together.
        await asyncio.sleep(node_reports.FACTS_INTERVAL_S * random.uniform(0.5, 1))
        if not builder.is_calm() or time.monotonic() >= until_s:
            return


async def report_node(builder: ReportBuilder, inventory: Inventory, node: OwnNode) -> None:
    written: NodeReport | None = None
    written_s, failures = 0.0, 0
    await inventory.settled.wait()
    while True:
        await _pause(builder)
        if not (facts := node.facts) or inventory.is_idle:
            continue
        try:
            report = builder.node()
            if node_reports.is_due(written, report, time.monotonic() - written_s):
                await node.publish(report, facts.uid)
                written, written_s = report, time.monotonic()
            labels = node_reports.labels_to_set(
                inventory.cards.values(), facts.labels, facts.our_labels, report.api
            )
            if labels != facts.our_labels or not labels.items() <= facts.labels.items():
                await node.set_labels(labels)
            failures = 0
        except ApiError as error:
            if not failures:
                log.warning("cannot write this node's GPUNode or labels, and will try again: %s", error)
            await asyncio.sleep(backoff_s(failures, error))
            failures += 1


async def keep_busy_node(table: TenantTable, node: OwnNode, is_wanted: bool) -> None:
    """Cluster Autoscaler rates a GPU node by `nvidia.com/gpu` alone, so it would take ours for idle. Both it
    and Karpenter judge by nodes' totals, so they would evict pods that fit no GPU elsewhere."""
    failures = 0
    while True:
        await asyncio.sleep(node_reports.FACTS_INTERVAL_S)
        try:
            if facts := node.facts:
                await node.keep(facts, is_wanted and bool(table.tenants))
            failures = 0
        except ApiError as error:
            if not failures:
                log.warning("cannot annotate this node for autoscalers, and will try again: %s", error)
            await asyncio.sleep(backoff_s(failures, error))
            failures += 1


async def report_pods(builder: ReportBuilder, source: PodSource, node: OwnNode) -> None:
    backlog, failures, quiet_until_s = Backlog(), 0, 0.0
    while True:
        await _pause(builder)
        if not source.synced:
            continue
        present = [report for report in builder.pods() if report.pod_uid in source.pods]
        for report in backlog.due(present, time.monotonic()):
            try:
                await node.publish_pod(report)
            except ApiError as error:
                backlog.tried(report, False, time.monotonic())
                if time.monotonic() >= quiet_until_s:
                    quiet_until_s = time.monotonic() + WARNING_INTERVAL_S
                    log.warning("cannot write a GPUPod, and will try again: %s", error)
                # A refusal concerns one pod: its namespace is ending, or its predecessor's GPUPod lingers.
                if error.status != 403:
                    await asyncio.sleep(backoff_s(failures, error))
                    failures += 1
                    break
            else:
                backlog.tried(report, True, time.monotonic())
                failures = 0
