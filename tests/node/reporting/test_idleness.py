"""What a node tells the controller of tenants that have no work."""

import json
from datetime import UTC, datetime

import pytest

from fairslice.core.reports.node_reports import GpuReport, NodeReport, TenantReport, is_due
from hack.cluster.waiting import wait_until
from tests.node.monitors.test_enforcement import ask, puppet


@pytest.mark.slow
def test_only_a_tenant_with_no_work_is_idle_and_one_kernel_ends_that(node):
    def idle_s():
        tenants = [
            each for gpu in json.loads(node.get("/report"))["status"]["gpus"] for each in gpu["tenants"]
        ]
        return {each["container"]: each["idleSeconds"] for each in tenants}

    long, quiet = (
        puppet(node, f"--gpu {gpu} --memory 1Gi --name {name}") for gpu, name in enumerate(("long", "quiet"))
    )
    ask(long, "gpu.launch(10**12)")
    ask(quiet, "gpu.launch(1000) or gpu.synchronize()")
    wait_until("it is idle", lambda: idle_s()["quiet"] >= 10)
    assert idle_s()["long"] == 0
    ask(quiet, "gpu.launch(1000) or gpu.synchronize()")
    wait_until("it has worked", lambda: idle_s()["quiet"] == 0, 9)


def test_waking_is_news_but_staying_idle_is_not():
    def report(idle_s):
        tenant = TenantReport(slices=4, time_share=0.1, idle_seconds=idle_s)
        return NodeReport(
            reported_at=datetime.now(UTC),
            gpus=(GpuReport(uuid="g", model="T4", slices=64, tenants=(tenant,)),),
        )

    assert [is_due(report(old), report(new), 10) for old, new in ((600, 610), (600, 0), (20, 0))] == [
        False,
        True,
        False,
    ]
