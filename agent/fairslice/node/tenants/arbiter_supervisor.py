"""Runs the arbiter's process, starts it again if it dies or hangs, and tells it of tenants."""

import asyncio
import contextlib
import dataclasses
import json
import logging
from collections import deque
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from fairslice.core.arbitration.turns import ArbiterSettings
from fairslice.core.elastic.processes import ProcessMemory
from fairslice.core.tenants.tenant import Tenant
from fairslice.core.tenants.usage import Usage
from fairslice.service import children

log = logging.getLogger(__name__)

ENDED = "the arbiter ended with status"  # the doctor looks for this in the log
RESTART_DELAY_S = 0.5
# Callers wait this long for an answer, and then go on without it.
PATIENCE_S = 0.5
HUNG_S = 10.0
# The arbiter speaks of refusals once between collections, so this bounds the work that they can cause.
REFUSAL_DELAY_S = 1.0


class ArbiterSupervisor:
    def __init__(self, policy: ArbiterSettings) -> None:
        self.ready = False
        self.restarts = 0
        self.on_usage: Callable[[str, list[Usage]], None] = lambda name, usages: None
        self.on_memory: Callable[[], None] = lambda: None  # some process has news of its memory
        self.has_heard_tenant = False  # some tenant has spoken to the arbiter since the last collection
        self._policy_json = json.dumps(dataclasses.asdict(policy))
        self._puts: dict[str, dict[str, Any]] = {}  # to repeat to the next arbiter
        self._writer: asyncio.StreamWriter | None = None
        self._awaited: deque[asyncio.Future[Any]] = deque()

    def put(self, tenant: Tenant, folder: Path) -> None:
        share, gpus = dataclasses.asdict(tenant.share), list(tenant.quota_bytes)
        self._puts[tenant.name] = {
            "name": tenant.name,
            "folder": str(folder),
            "gpus": gpus,
            "share": share,
            "sharing": tenant.sharing,
        }
        self._send("put", **self._puts[tenant.name])

    def drop(self, name: str) -> None:
        if self._puts.pop(name, None):
            self._send("drop", name=name)

    def pass_on(self, gpu: str, bytes_by_pid: Mapping[int, int]) -> None:
        """Tells each process on the GPU how much memory NVML sees it hold."""
        self._send("observed", gpu=gpu, bytes_by_pid=bytes_by_pid)

    def announce_limits(self, name: str) -> None:
        self._send("limits", name=name)

    async def read_memory(self, names: Sequence[str]) -> dict[str, list[ProcessMemory]] | None:
        """What each of these tenants' processes says, or None if the arbiter does not answer."""
        answered = self._send("memory", names=names)
        if not (answered and (await asyncio.wait([answered], timeout=PATIENCE_S))[0] and answered.result()):
            return None
        return {
            name: [ProcessMemory(pid, tuple(used), *rest) for pid, used, *rest in processes]
            for name, processes in zip(names, answered.result(), strict=True)
        }

    async def collect(self, also: Collection[str] = ()) -> None:
        """Has `on_usage` called for each tenant whose figures have changed, and for those in `also`. When
        it returns, earlier calls have taken effect."""
        if answered := self._send("usage", also=list(also)):
            await asyncio.wait([answered], timeout=PATIENCE_S)

    async def run(self) -> None:
        while True:
            status = await self._run_once()
            log.error("%s %s; tenants pace themselves until it is back", ENDED, status)
            self.restarts += 1
            await asyncio.sleep(RESTART_DELAY_S)

    async def _run_once(self) -> int | None:
        async with children.started("fairslice.arbiter", self._policy_json) as (
            reader,
            self._writer,
            process,
        ):
            try:
                for put in self._puts.values():
                    self._send("put", **put)
                self._send("usage")
                with contextlib.suppress(ConnectionError, asyncio.IncompleteReadError):
                    while True:
                        self._hear(json.loads(await reader.readuntil()))
            finally:
                self.ready, self._writer = False, None
                while self._awaited:
                    self._awaited.popleft().set_result(None)
        return process.returncode

    def _send(self, op: str, **arguments: Any) -> asyncio.Future[Any] | None:
        if self._writer is None:
            return None
        loop = asyncio.get_running_loop()
        self._writer.write(json.dumps({"op": op, **arguments}).encode() + b"\n")
        answered: asyncio.Future[Any] = loop.create_future()
        watchdog = loop.call_later(HUNG_S, self._writer.transport.abort)
        answered.add_done_callback(lambda _: watchdog.cancel())
        self._awaited.append(answered)
        return answered

    def _hear(self, line: dict[str, list[dict[str, Any]]] | list[Any] | str | None) -> None:
        if line == "refused":
            asyncio.get_running_loop().call_later(REFUSAL_DELAY_S, self._send, "usage")
        elif line == "memory":
            self.on_memory()
        elif isinstance(line, str):
            self.has_heard_tenant = True
        else:
            if isinstance(line, dict):
                self.ready, self.has_heard_tenant = True, False
                for name, gpus in line.items():
                    self.on_usage(name, [Usage.from_json(each) for each in gpus])
            self._awaited.popleft().set_result(line)
