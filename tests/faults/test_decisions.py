"""Rare meetings of faults, played step by step against the agent's parts in this process."""

import asyncio
import base64
import errno
import json
import os
from dataclasses import replace
from types import SimpleNamespace

import pynvml
import pytest

from fairslice._proto import deviceplugin_pb2 as pb
from fairslice.core.allocation.slices import slice_ids
from fairslice.core.devices.gpus import Gpu
from fairslice.core.devices.health import Examination
from fairslice.core.ecosystem.kai_tickets import TICKETS
from fairslice.core.errors import InputError
from fairslice.core.requests.pods import Container, Pod
from fairslice.core.requests.request import RESOURCE, TICKET
from fairslice.core.shares import Share
from fairslice.core.tenants.grants import Grant
from fairslice.core.tenants.tenant import Owner
from fairslice.core.units import GIB
from fairslice.gpu.driver_files import DriverError, DriverMismatchError
from fairslice.gpu.nvml import Nvml
from fairslice.kubelet.channel import KubeletError
from fairslice.node.agent import Agent
from fairslice.node.config import AgentConfig
from fairslice.node.devices import cgroups
from fairslice.node.devices.samples import Sample
from fairslice.node.frontends.device_plugin import frontend, reconciler
from fairslice.node.state.store import CONTAINER_FOLDER, LOCKS, Store
from tests.tenants import tenant_of_slices

CARD = Gpu("GPU-a", 0, 0, "model", 16 * GIB, processes={})
SLICES = tuple(slice_ids(CARD.uuid, CARD.slice_count))
FEW = SLICES[:4]
POD = Pod("ns", "pod", "uid", {"init": Container(4, kind="init"), "app": Container(4)})
APP = Owner("ns", "pod", "app")


class Node:
    """An agent none of whose loops run, with a kubelet and an API server that say what the test sets."""

    def __init__(self, folder):
        self.folder, self.store = folder, Store(folder / "state")
        self.api = SimpleNamespace(synced=False, pods={}, warn=lambda *_: None)
        self.listing = {}  # None: the kubelet fails
        (folder / "device-plugins").mkdir()

    def start(self, **settings):
        config = AgentConfig.model_validate({"version": "1", "kubeletRoot": self.folder, **settings})
        self.agent = Agent(config, self.store, self.api)
        self.front, self.table = self.agent._frontend._plugin, self.agent._table
        self.reconciler = self.front._reconciler
        self.inventory = self.agent._inventory

    def sample(self, processes={}):  # noqa: B006
        card = replace(CARD, processes=processes)
        self.inventory._hear(Sample("1", [card], {card.uuid: Examination()}, []))

    def show(self, pod):
        self.api.synced, self.api.pods = True, {pod.uid: pod}

    def damage(self, name, ids, created_s=0, **more):
        self.store.write_tenant(tenant_of_slices(name, 1, 0, ids, 0.25, Share.of_time(0.25), **more))
        (self.store.folder(name) / "record.json").write_text("{")
        os.utime(self.store.folder(name) / LOCKS, (created_s, created_s))

    def checkpoint(self, names, ids=FEW, resource=RESOURCE):
        """Each tenant is named after its container."""

        def entry(name):
            mount = pb.Mount(container_path=str(CONTAINER_FOLDER), host_path=str(self.store.folder(name)))
            reply = base64.b64encode(pb.ContainerAllocateResponse(mounts=[mount]).SerializeToString())
            whose = {"PodUID": POD.uid, "ContainerName": name, "ResourceName": resource}
            return whose | {"DeviceIDs": {"-1": ids}, "AllocResp": reply.decode()}

        path = self.folder / "device-plugins/kubelet_internal_checkpoint"
        path.write_text(json.dumps({"Data": {"PodDeviceEntries": list(map(entry, names))}}))

    async def list_containers(self, *_):
        if self.listing is None:
            raise KubeletError("no answer")
        return self.listing


@pytest.fixture
def node(tmp_path, monkeypatch):
    node = Node(tmp_path)
    monkeypatch.setattr(reconciler, "list_containers", node.list_containers)
    monkeypatch.setattr(reconciler, "HURRY_FOR_S", 0)
    monkeypatch.setattr(frontend, "FILES_PATIENCE_S", 0)
    monkeypatch.setattr(reconciler, "LINGER_S", 0)
    return node


@pytest.fixture
def run():
    with asyncio.Runner() as runner:
        yield runner.run


@pytest.mark.parametrize("init_created_s", [1, 3])
def test_a_rebuilt_init_container_is_not_taken_for_the_app_container_with_its_slices(
    node, run, init_created_s
):
    node.damage("init", FEW, init_created_s), node.damage("app", FEW, 2)
    node.checkpoint(["app", "init"])
    node.listing = {APP: frozenset(FEW)}
    node.start(), node.sample()
    run(node.reconciler.confirm())
    tenants = node.table.tenants
    assert (tenants["init"].serial < tenants["app"].serial) == (init_created_s < 2)

    node.show(POD)
    run(node.reconciler.confirm())
    assert {name: each.owner.container for name, each in tenants.items()} == {"init": "init", "app": "app"}


def test_an_empty_checkpoint_does_not_cost_a_living_container_its_folder(node, run):
    node.damage("app", FEW)
    node.checkpoint([])
    node.start(), node.sample(), node.show(POD)
    run(node.reconciler.confirm())
    assert node.store.damaged == {"app"}
    node.show(replace(POD, ended=True))
    run(node.reconciler.confirm())
    assert not node.store.damaged


def test_a_whole_gpu_is_not_given_again_while_a_containers_process_is_on_it(node, run, monkeypatch):
    contained, of_the_node = 7, 8
    monkeypatch.setattr(cgroups, "is_in_container", lambda pid: pid == contained)
    whole = replace(POD, containers={"app": Container(len(SLICES))})
    node.start(), node.sample({contained: GIB}), node.show(whole)
    run(node.front.allocate(SLICES))
    node.listing = {APP: frozenset(SLICES)}
    run(node.reconciler.confirm())

    node.listing = {}
    for asking in (node.front.prefer(SLICES, [], 4), node.front.allocate(FEW)):
        with pytest.raises(InputError, match="still in use"):
            run(asking)
    node.show(replace(whole, ended=True))
    run(node.reconciler.confirm())
    assert len(node.table.tenants) == 1

    node.sample({of_the_node: GIB})
    run(node.reconciler.confirm())
    assert not node.table.tenants


def test_nvml_that_cannot_count_the_cards_has_not_started(monkeypatch):
    def fail():
        raise pynvml.NVMLError(pynvml.NVML_ERROR_UNKNOWN)

    monkeypatch.setattr(pynvml, "nvmlInit", lambda: None)
    monkeypatch.setattr(pynvml, "nvmlSystemGetDriverVersion", lambda: "1")
    monkeypatch.setattr(pynvml, "nvmlDeviceGetCount", fail)
    with pytest.raises(DriverError, match="Unknown Error"):
        Nvml(None)


def test_an_agent_that_began_with_the_driver_let_go_ends_if_it_returns_in_another_version(node):
    node.start()
    driver = node.inventory.driver
    driver.problem = DriverMismatchError("mismatch")
    node.agent._on_sample()  # it has been so from the start, and a new container would not help

    driver.released, driver.problem = True, DriverError("let go")
    node.agent._on_sample()
    driver.released, driver.problem = False, DriverMismatchError("mismatch")
    with pytest.raises(InputError, match="changed version"):
        node.agent._on_sample()


def test_a_container_that_is_to_be_confirmed_waits_for_the_kubelet_and_the_api_server(node, run):
    node.start(confirmBeforeStart=True), node.sample()
    run(node.front.allocate(FEW))
    run(node.front.prepare(FEW))  # an init container is in no listing

    for node.listing, silent in ((None, "kubelet"), ({APP: frozenset(FEW)}, "API server")):
        with pytest.raises(InputError, match=silent):
            run(node.front.prepare(FEW))
    node.show(POD)
    run(node.front.prepare(FEW))


def test_a_rebuilt_ticket_has_its_queue_and_its_share_even_with_a_late_driver(node, run):
    node.damage("app", (TICKETS[0],), granted_bytes=(Grant(CARD.uuid, 4 * GIB),))
    node.checkpoint(["app"], TICKETS[:1], TICKET)
    node.start(mode="kai")
    node.show(replace(POD, containers={"app": Container(1)}, labels={"kai.scheduler/queue": "vision"}))
    run(node.reconciler.confirm())
    node.sample()
    run(node.reconciler.confirm())
    tenant = node.table.tenants["app"]
    assert (tenant.pool, tenant.share.guarantee) == ("vision", 0.25)


def test_withheld_slices_stay_withheld_while_their_card_cannot_be_read(node, run):
    async def withheld_after(*samples):
        backstop, counts = node.agent._enforcement, []
        task = asyncio.create_task(backstop.run())
        for processes in samples:
            node.sample(processes)
            backstop.sampled.set()
            await asyncio.sleep(0)
            counts.append(node.inventory.withheld_slices.total())
        task.cancel()
        return counts

    node.start()
    stray = {os.getpid(): GIB}
    assert run(withheld_after(stray, stray, None, None, stray, {})) == [0, 4, 4, 4, 4, 0]


def test_beneath_kai_a_full_disk_withdraws_the_tickets_that_nobody_holds(node, run):
    node.start(mode="kai"), node.sample()
    run(node.front.allocate(TICKETS[:1]))
    node.store.disk.fail(OSError(errno.ENOSPC, "No space left"))
    assert [ticket for ticket, healthy in node.front.health().items() if healthy] == [TICKETS[0]]
