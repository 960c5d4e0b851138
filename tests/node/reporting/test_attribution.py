"""The agent's figures against the simulated GPU's own ledger."""

import sys
import tempfile
import time
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from fairslice.core.units import GIB, MIB, SECOND
from fairslice.sim.machine import Card
from hack.cluster.waiting import wait_until
from hack.harness.kubernetes_node import KubernetesNode
from hack.harness.standalone import WORKLOAD

pytestmark = pytest.mark.slow

# Wants the part of the GPU in its argument, in one kernel for each period. NVML's window is as long.
PART_TIME = """
import sys, time
from fairslice.sim.workload import Gpu, say
gpu, part, period_s = Gpu(), float(sys.argv[1]), 0.2
gpu.allocate(int(part * 1000 + 2) << 20)
say(ready=True)
while True:
    time.sleep(period_s - time.monotonic() % period_s)
    if part:
        gpu.launch(int(part * period_s * 1e9))
        gpu.synchronize()
"""
LOADS = {"tenth": 0.1, "heavy": 0.4, "idle": 0}


@pytest.fixture
def node():
    with tempfile.TemporaryDirectory() as folder, KubernetesNode(Path(folder), [Card(16 * GIB)] * 2) as node:
        node.start_agent()
        node.gpus = [each.labels["gpu"] for each in node.samples("gpu_info")]
        yield node


def start(node, name, gpu, settings, *command):
    """Containers fill one card after another, so each group of them must add up to a card."""
    folder = node.admit_pod(name, 21, settings)
    wait_until(f"{name} is known", lambda: node.samples("container_info", pod=name, gpu=gpu))
    program = node.container(folder, gpu, *command)
    program.hear()
    return program


def scrape(node):
    """Gives the sum of a metric's series that have some labels, all at this moment."""
    samples = [
        each for family in text_string_to_metric_families(node.get("/metrics")) for each in family.samples
    ]
    return lambda name, **labels: sum(
        each.value
        for each in samples
        if each.name == f"fairslice_{name}" and labels.items() <= each.labels.items()
    )


def parts(node, programs):
    """By pod, the part of the coming seconds that the agent reports, and that the card really ran."""

    def read():
        metric, ledgers = scrape(node), [node.machine.snapshot(index) for index in range(2)]
        ran_ns = {each.pid: each.busy_ns for ledger in ledgers for each in ledger.processes}
        reported_s = {pod: metric("container_gpu_seconds_total", pod=pod) for pod in programs}
        return (
            ledgers[0].now_ns / SECOND,
            reported_s,
            {pod: ran_ns[p.pid] / SECOND for pod, p in programs.items()},
        )

    began_s, *before = read()
    time.sleep(3)
    ended_s, *after = read()
    return [
        {pod: (b[pod] - a[pod]) / (ended_s - began_s) for pod in programs}
        for a, b in zip(before, after, strict=True)
    ]


def wait_for_agreement(node, programs):
    """A busy machine holds a program up in its turn, which is charged too. So there are several tries."""
    for _ in range(15):
        reported, ran = parts(node, programs)
        if reported == pytest.approx(ran, abs=0.03):
            break
    assert reported == pytest.approx(ran, abs=0.03)
    return reported


def test_each_pod_shows_its_own_load_capped_or_not_and_a_namesake_inherits_none_of_it(node):
    programs = {
        f"{name}-{kind}": start(
            node, f"{name}-{kind}", gpu, settings, sys.executable, "-c", PART_TIME, str(part)
        )
        for kind, gpu, settings in (("free", node.gpus[0], {}), ("capped", node.gpus[1], {"time-limit": 0.5}))
        for name, part in LOADS.items()
    }
    reported = wait_for_agreement(node, programs)
    for kind in "free", "capped":
        assert reported[f"heavy-{kind}"] > reported[f"tenth-{kind}"] > reported[f"idle-{kind}"] == 0

    [before] = node.samples("container_info", pod="heavy-free")
    programs.pop("heavy-free").end()
    node.delete_pod("heavy-free")
    programs["heavy-free"] = start(node, "heavy-free", node.gpus[0], {}, sys.executable, "-c", PART_TIME, "0")
    uid = next(
        each["metadata"]["uid"]
        for each in node.api.objects("pods")
        if each["metadata"]["name"] == "heavy-free"
    )
    assert uid != before.labels["uid"]
    wait_until("the namesake is known", lambda: node.samples("container_info", uid=uid))
    assert wait_for_agreement(node, programs)["heavy-free"] == 0
    assert len(node.samples("container_info", pod="heavy-free")) == 1
    assert node.metric("container_memory_limit_bytes", pod="heavy-free") == 21 * 256 * MIB
    assert node.metric("container_memory_used_bytes", pod="heavy-free") == 302 * MIB
    wait_until(
        "its peak is its own",
        lambda: node.metric("container_memory_peak_bytes", pod="heavy-free") == 302 * MIB,
    )


def test_containers_and_unattributed_add_up_to_the_device(node):
    gpu, load = node.gpus[0], (*WORKLOAD, "--kernel-us=5000")
    tenants = [start(node, name, gpu, {}, *load, "--hold-mib=200") for name in ("one", "two")]
    node.bare(*WORKLOAD, "--seconds=60", "--hold-mib=1000", CUDA_VISIBLE_DEVICES=gpu)

    def memory_adds_up():
        metric = scrape(node)
        sizes = [metric(name) for name in ("container_memory_used_bytes", "gpu_unattributed_memory_bytes")]
        return sizes == [1000 * MIB, 1300 * MIB] and metric("gpu_memory_used_bytes") == 2300 * MIB

    wait_until("the memory adds up", memory_adds_up)
    assert node.machine.snapshot().used_bytes == 2300 * MIB
    wait_until("both have run", lambda: node.metric("container_gpu_seconds_total") > 3)
    for each in tenants:
        each.end()
    assert node.metric("gpu_unattributed_seconds_total") < 1.5  # NVML's samples may be a little ahead
    stray = node.bare(*load, CUDA_VISIBLE_DEVICES=gpu)
    wait_until("the stray's time shows", lambda: node.metric("gpu_unattributed_seconds_total") > 2)
    stray.end()

    metric = scrape(node)
    filled_s = metric("container_gpu_seconds_total") - metric("gpu_charged_idle_seconds_total")
    total_s = filled_s + metric("gpu_unattributed_seconds_total")
    assert total_s == pytest.approx(metric("gpu_busy_seconds_total"), rel=0.01)
