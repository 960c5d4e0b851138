"""What a full node costs, by counts of work. `make bench-density` times it."""

import asyncio
import sys
import tempfile
from contextlib import asynccontextmanager, contextmanager
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

import fairslice
from fairslice.core.allocation.slices import slice_ids
from fairslice.core.devices.gpus import Gpu, Sensors
from fairslice.core.devices.health import Examination
from fairslice.core.requests.pods import Container, Pod
from fairslice.core.tenants.tenant import Owner
from fairslice.core.tenants.usage import Usage
from fairslice.core.tenants.violations import UnenforcedProcess
from fairslice.core.units import GIB, SLICE_BYTES
from fairslice.node.agent import Agent
from fairslice.node.config import AgentConfig
from fairslice.node.devices.samples import Sample
from fairslice.node.frontends.device_plugin import reconciler
from fairslice.node.reporting import report_builder
from fairslice.node.state.store import Store
from fairslice.node.tenants.usage_collector import LONGEST_UNASKED_S
from fairslice.sim.kubelet import Kubelet

GPU, NEIGHBOURS, JOB_SLICES = "GPU-a", 5, 8


class Node:
    """An agent none of whose loops run, beside a kubelet with a listing and a checkpoint."""

    def __init__(self, folder, slice_count):
        self.kubelet, self.free = Kubelet(folder), slice_ids(GPU, slice_count)
        self.api = SimpleNamespace(synced=True, pods={})
        agent = Agent(AgentConfig(version="1", kubeletRoot=folder), Store(folder / "state"), self.api)
        self.front, self.table, self.observer = agent._frontend._plugin, agent._table, agent._report_builder
        self.usage, self.inventory, self.store = agent._usage, agent._inventory, agent._store
        self.reconciler = self.front._reconciler
        card = Gpu(GPU, 0, 0, "model", slice_count * SLICE_BYTES, processes={}, sensors=Sensors(0))
        self.inventory._hear(Sample("1", [card], {GPU: Examination()}, []))
        self.inventory.settled.set()
        self.kubelet._call = lambda method, request: getattr(self.front._plugin, method)(request, None)

    async def admit(self, name, count):
        self.api.pods[name] = Pod("ns", name, name, {"main": Container(count)})
        ids = await self.front.prefer(self.free, [], count)
        self.free = self.free[count:]
        folder = await self.kubelet.allocate(Owner("ns", name, "main"), ids, name)
        await self.reconciler.confirm()
        assert self.table.tenants[folder.name].configured
        return self.table.tenants[folder.name]

    async def delete(self, name):
        del self.api.pods[name], self.kubelet.held[Owner("ns", name, "main")]
        await self.reconciler.confirm()


@asynccontextmanager
async def node_with(neighbours_slices):
    with tempfile.TemporaryDirectory() as folder:  # tmp_path is too deep for sockets
        node = Node(Path(folder), NEIGHBOURS * neighbours_slices + JOB_SLICES)
        await node.kubelet.start()
        try:
            for number in range(NEIGHBOURS):
                await node.admit(f"neighbour-{number}", neighbours_slices)
            yield node
        finally:
            await node.kubelet.stop()


@contextmanager
def counting_steps():
    """Calls, and the lines of our package, in this thread."""

    def trace(frame, *_):
        counted.steps += 1
        return trace if frame.f_code.co_filename.startswith(fairslice.__path__[0]) else None

    counted, before = SimpleNamespace(steps=0), sys.gettrace()
    sys.settrace(trace)
    try:
        yield counted
    finally:
        sys.settrace(before)


def test_a_jobs_life_costs_the_same_however_many_slices_its_neighbours_hold(monkeypatch):
    async def steps_beside(neighbours_slices):
        async with node_with(neighbours_slices) as node:
            with counting_steps() as counted:
                await node.admit("job", JOB_SLICES)
                assert node.observer.node().gpus[0].reserved_slices == node.inventory.capacity()[GPU]
                await node.delete("job")
            assert len(node.table.tenants) == NEIGHBOURS
            return counted.steps

    monkeypatch.setattr(reconciler, "LINGER_S", 0)
    assert asyncio.run(steps_beside(512)) == pytest.approx(asyncio.run(steps_beside(2)), rel=0.1)


def test_the_arbiter_is_asked_only_after_a_tenant_has_stirred_or_a_long_quiet(monkeypatch):
    async def play():
        async def collect(also):
            asked.append(also)
            arbiter.has_heard_tenant = False

        async def rounds():
            for _ in range(10):
                await asyncio.sleep(0)
            return len(asked)

        async with node_with(2) as node:
            asked, arbiter = [], node.table.arbiter
            arbiter.collect = collect
            observing = asyncio.create_task(node.observer.run())
            assert await rounds() == 1  # to see where things stand
            await node.admit("idle", JOB_SLICES)
            assert await rounds() == 1
            arbiter._hear("stirred")
            assert await rounds() == 2
            node.usage._collected_s -= LONGEST_UNASKED_S  # one may be alone, and too light for NVML
            assert await rounds() == 3
            observing.cancel()

    monkeypatch.setattr(report_builder, "INTERVAL_S", 0)
    asyncio.run(play())


def test_the_counters_are_written_only_when_they_change():
    async def play():
        async with node_with(2) as node:
            tenant = await node.admit("job", JOB_SLICES)
            path = node.store.state_dir / "usage.json"
            for usage, is_news in [(Usage(used_bytes=1), True), (Usage(used_bytes=1), False)] + 2 * [
                (Usage(used_bytes=1, gpu_ns=1), True)
            ]:
                node.usage.meter.record(tenant, GPU, usage)
                await node.usage.flush()
                await node.usage._flushing
                assert path.exists() == is_news
                path.unlink(missing_ok=True)

    asyncio.run(play())


def test_a_tenant_at_rest_is_charged_for_its_stray_as_it_comes_grows_and_goes():
    async def play():
        async def collect(also):
            for name in also:
                node.table.arbiter.on_usage(name, [Usage(used_bytes=GIB)])

        async with node_with(2) as node:
            tenant = await node.admit("job", JOB_SLICES)
            node.table.arbiter.collect, stray = (
                collect,
                UnenforcedProcess(GPU, 1, GIB, tenant.owner, tenant.name),
            )
            for node.usage.unenforced, used_gib in (
                ([stray], 2),
                ([replace(stray, used_bytes=2 * GIB)], 3),
                ([], 1),
            ):
                await node.usage.collect()
                assert node.usage.meter.latest(tenant, GPU).used_bytes == used_gib * GIB

    asyncio.run(play())
