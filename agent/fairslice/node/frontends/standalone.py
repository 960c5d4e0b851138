"""Tenants with no Kubernetes: admitted for `fairslice run`, released when its command has ended."""

import asyncio
import contextlib
import logging
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

import grpc

from fairslice._proto import agent_pb2 as pb
from fairslice._proto import agent_pb2_grpc as rpc
from fairslice.core.allocation import standalone
from fairslice.core.devices import visible_devices
from fairslice.core.devices.gpus import Gpu
from fairslice.core.errors import InputError, quoted
from fairslice.core.requests.memory import parse_memory
from fairslice.core.requests.request import parse_settings, suggest
from fairslice.core.tenants.edits import can_be_preloaded
from fairslice.core.tenants.grants import Grant
from fairslice.core.tenants.tenant import Owner, Runner, Tenant
from fairslice.core.tenants.violations import WarningEvent
from fairslice.core.units import format_bytes, whole_slices
from fairslice.node.devices.inventory import Inventory
from fairslice.node.elastic.manager import MemoryManager
from fairslice.node.state.store import LOCKS, Store, library_of
from fairslice.node.tenants.table import TenantTable
from fairslice.node.tenants.usage_collector import UsageCollector
from fairslice.service.sockets import AGENT_SOCKET, short_path

log = logging.getLogger(__name__)

SWEEP_INTERVAL_S = 1.0
LONGEST_NAME = 253
RECOVERED = "recovered"  # the name of a tenant whose own was lost with its record


class StandaloneFrontend(rpc.AgentServicer):
    def __init__(
        self,
        table: TenantTable,
        usage: UsageCollector,
        inventory: Inventory,
        store: Store,
        memory: MemoryManager,
    ) -> None:
        if not can_be_preloaded(store.state_dir):
            raise InputError(
                f"LD_PRELOAD cannot name {quoted(store.state_dir)}: use no space, : or $ in --state-dir"
            )
        self._table, self._usage, self._inventory, self._store = table, usage, inventory, store
        self._socket_path = store.state_dir / AGENT_SOCKET
        self._memory, self._listening = memory, False

    def conditions(self) -> dict[str, bool]:
        return {"local_api": self._listening}

    def on_offer_changed(self) -> None:
        """Each admission looks at the cards afresh."""

    def owner_of(self, pid: int) -> None:
        """Commands share their cgroups, so one that has shed the interposer cannot be told from any other."""

    def may_learn_owner(self, pid: int) -> bool:
        return False

    def warn(self, owner: Owner | None, warning: WarningEvent) -> None:
        log.log(
            logging.INFO if warning.kind == "Normal" else logging.WARNING,
            "%s: %s",
            warning.reason,
            warning.message,
        )

    def evict(self, owner: Owner) -> None:
        log.warning("%s is left running: only pods can be evicted", owner)

    async def run(self) -> None:
        await self._wait_for_cards()
        self._recover()
        server = grpc.aio.server()
        rpc.add_AgentServicer_to_server(self, server)
        with short_path(self._socket_path) as path:
            server.add_insecure_port(f"unix:{path}")
            await server.start()
            self._listening = True
            try:
                while True:
                    await self._sweep()
                    await asyncio.sleep(SWEEP_INTERVAL_S)
            finally:
                await server.stop(grace=0.2)

    async def _wait_for_cards(self) -> None:
        """Here a machine that never had a GPU is a mistake. One that had may only be late with its driver."""
        inventory = self._inventory
        while not (
            inventory.settled.is_set()
            and (inventory.cards or inventory.driver_version or inventory.driver.problem)
        ):
            await asyncio.sleep(0.02)
        if not (inventory.cards or inventory.had_cards):
            reasons = "; ".join(f"GPU {each.index}: {each.reason}" for each in inventory.skipped)
            raise inventory.driver.problem or InputError(
                f"no GPU can be used: {reasons or 'the driver sees none'}"
            )

    def _recover(self) -> None:
        """A tenant whose record is damaged gets free slices for the quota that its own files still state."""
        for name in sorted(self._store.damaged):
            if not self._is_in_use(name):
                self._store.remove(name)
            elif (limits := self._store.limits(name)) and (ids := self._slice_ids_for(limits.grants)):
                self._table.rebuild(name, limits.grants, ids, Owner("", "", RECOVERED))

    def _slice_ids_for(self, grants: Collection[Grant]) -> list[str]:
        return standalone.slice_ids_for(grants, self._inventory.cards, self._table.tenants.values())

    async def Admit(
        self, request: pb.AdmitRequest, context: grpc.aio.ServicerContext[Any, Any]
    ) -> pb.AdmitResponse:
        await self._sweep()
        try:
            tenant = self._admit(request)
            await self._table.stored(tenant)
        except InputError as error:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))
        await self._usage.collect()  # so that the arbiter is listening before the first launch

        folder = self._store.folder(tenant.name)
        response = pb.AdmitResponse(locks_path=str(folder / LOCKS), knows_visible_devices=True)
        response.environment[visible_devices.VARIABLE] = ",".join(gpu for gpu, _ in tenant.granted_bytes)
        if tenant.intercepted:
            response.search_paths["LD_PRELOAD"] = str(folder / library_of(tenant))
        if driver := self._inventory.driver.files:
            response.search_paths["LD_LIBRARY_PATH"] = str(driver.libraries)
        return response

    async def Resize(
        self, request: pb.ResizeRequest, context: grpc.aio.ServicerContext[Any, Any]
    ) -> pb.ResizeResponse:
        await self._sweep()
        try:
            tenant = self._named(request.name)
            status = await self._memory.resize(tenant.name, whole_slices(request.memory_bytes))
        except InputError as error:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))
        size_bytes = min(self._table.tenants.get(tenant.name, tenant).quota_bytes.values())
        return pb.ResizeResponse(memory_bytes=size_bytes, is_done=status.state == "done", note=status.note)

    def _named(self, name: str) -> Tenant:
        tenants = [each for each in self._table.tenants.values() if each.owner and not each.owner.pod]
        found = [each for each in tenants if each.containers == (name,)]
        if len(found) > 1:
            raise InputError(f"{len(found)} commands have the name {quoted(name)}: give each its own --name")
        if not found:
            hint = suggest(name, [each.containers[0] for each in tenants][-20:]) if tenants else "it has none"
            raise InputError(f"the agent knows no tenant {quoted(name)}; {hint}")
        return found[0]

    def _admit(self, request: pb.AdmitRequest) -> Tenant:
        if not (0 < len(request.name) <= LONGEST_NAME and request.name.isprintable()):
            raise InputError(
                f"--name is {quoted(request.name)}: use 1 to {LONGEST_NAME} printable characters"
            )
        grants, share = standalone.place(
            request.memory_bytes,
            parse_settings(request.settings, "--"),
            self._choices(request),
            self._table.tenants.values(),
            self._inventory.withheld_slices,
        )
        owner, runner = Owner("", "", request.name), _runner(request.pid)
        if runner is None:
            raise InputError("the agent cannot see this process: run both in the same PID namespace")
        if 0 < (memory := parse_memory(request.settings, "--")).limit_bytes < request.memory_bytes:
            raise InputError(
                f"--memory-limit is {format_bytes(memory.limit_bytes)}, below --memory: raise it"
            )
        return self._table.admit(
            grants,
            self._slice_ids_for(grants),
            lambda tenant: replace(
                tenant, share=share, configured=True, owner=owner, runner=runner
            ).with_elasticity(request=memory, consents=bool(memory.limit_bytes)),
        )

    def _choices(self, request: pb.AdmitRequest) -> list[list[Gpu]]:
        inventory = self._inventory
        if request.visible_devices:
            return visible_devices.resolve(
                request.visible_devices, inventory.cards.values(), inventory.skipped, request.in_bus_order
            )
        return standalone.by_index(request.gpu_indexes, inventory.cards.values())

    async def _sweep(self) -> None:
        await self._table.release([name for name, t in self._table.tenants.items() if self._is_over(t)])

    def _is_over(self, tenant: Tenant) -> bool:
        if tenant.runner is None and tenant.owner != Owner("", "", RECOVERED):
            return False  # a pod's
        if tenant.runner and tenant.runner == _runner(tenant.runner.pid):
            return False
        return not self._is_in_use(tenant.name)

    def _is_in_use(self, name: str) -> bool:
        return bool(self._store.user_pids(name)) or _is_inherited(name)


def _is_inherited(name: str) -> bool:
    """Whether some process still has this tenant in LD_PRELOAD. Launchers close their children's files."""
    for path in (entry / "environ" for entry in Path("/proc").iterdir() if entry.name.isdigit()):
        with contextlib.suppress(OSError):
            if f"/{name}/libfairslice".encode() in path.read_bytes():
                return True
    return False


def _runner(pid: int) -> Runner | None:
    try:
        state, *fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except OSError:
        return None
    return None if state == b"Z" else Runner(pid, start_ticks=int(fields[18]))
