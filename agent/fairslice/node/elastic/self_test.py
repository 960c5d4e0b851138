"""A GPU lends only after a process of ours has slept on it and woken whole."""

import asyncio
import json
import logging
import time
from collections import Counter
from collections.abc import Callable

from fairslice.core.allocation.slices import count_reserved
from fairslice.core.devices.gpus import Gpu
from fairslice.core.elastic.eligibility import SwapSpeed
from fairslice.core.tenants.violations import WarningEvent
from fairslice.core.units import GIB, SLICE_BYTES, format_bytes
from fairslice.gpu.checkpoint import FILLED_BYTES, CheckpointError
from fairslice.gpu.driver_files import ENTRY_LIBRARIES
from fairslice.node.devices.inventory import Inventory
from fairslice.node.state.records import LoanRecord, SelfTestResult
from fairslice.node.state.store import Store
from fairslice.node.tenants.frontend import Warn
from fairslice.node.tenants.table import TenantTable
from fairslice.service import children

log = logging.getLogger(__name__)

NEEDED_BYTES = FILLED_BYTES + GIB  # with its context
LONGEST_S = 30.0
POLL_S = 0.02
NO_ROOM = f"its GPU has not had the {format_bytes(NEEDED_BYTES)} free that its self-test needs"
_NEVER_ENDED = "its GPU's self-test never ended"


class SelfTests:
    """Results hold for one version of the driver. A failure is also forgotten while its GPU is cordoned."""

    def __init__(self, table: TenantTable, inventory: Inventory, store: Store) -> None:
        self.set_aside_bytes = Counter[str]()
        self.warn: Warn = lambda owner, warning: None
        self.on_change: Callable[[], None] = lambda: None
        self._table, self._inventory, self._store = table, inventory, store
        self._results = (store.read(LoanRecord) or LoanRecord(version=1)).gpus
        self._wanted = asyncio.Queue[str]()
        self._pending: set[str] = set()

    def result(self, card: Gpu) -> SelfTestResult | None:
        """None while the test is to come, or under way. Asking has it run."""
        version, found = self._inventory.driver_version, self._results.get(card.uuid)
        if card.uuid in self._pending:
            return None
        if found and version in ("", found.driver_version):
            return found
        if not self._has_room(card):
            return SelfTestResult(driver_version=version, problem=NO_ROOM)
        if version and not card.fault:
            self._pending.add(card.uuid)
            self._wanted.put_nowait(card.uuid)
        return None

    def stop_lending(self, card: Gpu, problem: str) -> None:
        found = self._results.get(card.uuid)
        if found and not found.problem:
            self._note(card, found.model_copy(update={"problem": problem}))

    def forget_cordoned(self) -> None:
        for uuid, card in self._inventory.cards.items():
            if card.outage == "cordon" and uuid in self._results and self._results[uuid].problem:
                self._store_result(uuid, None)

    async def run(self) -> None:
        """One at a time, as each takes the host's memory from the agent's own."""
        while True:
            uuid = await self._wanted.get()
            try:
                if (card := self._inventory.cards.get(uuid)) and self._has_room(card):
                    await self._test(card)
            finally:
                self._pending.discard(uuid)
                self.set_aside_bytes.clear()
                self.on_change()

    def _has_room(self, card: Gpu) -> bool:
        """After a change of driver there may be loans already."""
        tenants = [each for each in self._table.tenants.values() if card.uuid in each.quota_bytes]
        taken = count_reserved(card.uuid, tenants) + self._inventory.withheld_slices[card.uuid]
        lent_bytes = sum(each.allowed_bytes(card.uuid) - each.quota_bytes[card.uuid] for each in tenants)
        return (card.slice_count - taken) * SLICE_BYTES - lent_bytes >= NEEDED_BYTES

    async def _test(self, card: Gpu) -> None:
        version = self._inventory.driver_version
        self.set_aside_bytes[card.uuid] = NEEDED_BYTES
        self.on_change()
        # If the test takes the node down, it must not run again at the next boot.
        self._store_result(card.uuid, SelfTestResult(driver_version=version, problem=_NEVER_ENDED))
        try:
            await self._store.disk.settle(LONGEST_S)
            async with asyncio.timeout(LONGEST_S):
                result = SelfTestResult(driver_version=version, speed=await self._measure(card))
        except asyncio.CancelledError:  # the agent is ending, through no fault of the test
            del self._results[card.uuid]
            self._store.write_now(LoanRecord(version=1, gpus=self._results))
            raise
        except (CheckpointError, OSError, TimeoutError) as error:
            cause = f"it took over {LONGEST_S:.0f} s" if isinstance(error, TimeoutError) else error
            result = SelfTestResult(driver_version=version, problem=f"its GPU failed the self-test: {cause}")
        self._note(card, result)

    async def _measure(self, card: Gpu) -> SwapSpeed:
        files, times_s = self._inventory.driver.files, dict[str, float]()
        library = str(files.libraries / ENTRY_LIBRARIES[0]) if files else ENTRY_LIBRARIES[0]
        async with children.started("fairslice.gpu.checkpoint", library, card.uuid) as (
            reader,
            writer,
            process,
        ):

            async def step() -> None:
                writer.write(b"\n")
                answer = json.loads(await reader.readline() or '{"error": "its process ended"}')
                if "error" in answer:
                    raise CheckpointError(answer["error"])
                times_s.update(answer)

            async def until_nvml_shows(is_right: Callable[[int], bool]) -> None:
                while (now := self._inventory.cards.get(card.uuid, card).processes) is None or not is_right(
                    now.get(process.pid, 0)
                ):
                    await asyncio.sleep(POLL_S)

            self._inventory.own_pids = {process.pid}
            await step()
            await until_nvml_shows(lambda size_bytes: size_bytes >= FILLED_BYTES)
            await step()
            suspended_s = time.monotonic()
            await until_nvml_shows(lambda size_bytes: not size_bytes)
            lag_s = time.monotonic() - suspended_s
            await step()
        out_s, in_s = (max(times_s[f"{way}_s"] - times_s[f"empty_{way}_s"], 0) for way in ("out", "in"))
        fixed_s = max(times_s["empty_out_s"], times_s["empty_in_s"])
        return SwapSpeed(fixed_s, out_s / FILLED_BYTES, in_s / FILLED_BYTES, lag_s)

    def _note(self, card: Gpu, result: SelfTestResult) -> None:
        self._store_result(card.uuid, result)
        if result.problem:
            cure = "It lends again once its driver has changed, or it has been cordoned and uncordoned"
            self.warn(
                None,
                WarningEvent("GPULoansUnavailable", f"{card} lends to nobody, as {result.problem}. {cure}"),
            )
        else:
            log.info("%s has passed the self-test of loans: %s", card, result.speed)

    def _store_result(self, uuid: str, result: SelfTestResult | None) -> None:
        self._results = {key: each for key, each in (self._results | {uuid: result}).items() if each}
        self._store.write_soon(LoanRecord(version=1, gpus=self._results))
