"""The node's GPUs and their health, kept current by a thread so that a hung NVML blocks nothing else."""

import asyncio
import contextlib
import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

from fairslice.core.cards import HARMLESS_XIDS, Card, Skipped, is_named
from fairslice.core.errors import InputError
from fairslice.gpu.nvml import CardError, Nvml
from fairslice.node import cgroups
from fairslice.node.config import GpuChoice

log = logging.getLogger(__name__)

SAMPLE_INTERVAL_S = 1.0
NO_LIMIT_BYTES = 2**64 - 1  # NVML's way to clear a cgroup's limit


class Inventory:
    """`cards` and `skipped` are replaced whole, so any thread may read them."""

    def __init__(self, nvml_library: Path | None, choice: GpuChoice) -> None:
        self.cards: dict[str, Card] = {}
        self.skipped: list[Skipped] = []
        self.sampled_ns = time.monotonic_ns()
        self._nvml = Nvml(nvml_library)
        self.driver_version = self._nvml.driver_version
        self._choice = choice
        self._xids: dict[str, int] = {}
        self._containers_to_limit: deque[tuple[Path, str, Mapping[str, int]]] = deque()
        self._check_names(self._discover())
        if not self.cards:
            reasons = "; ".join(f"GPU {each.index}: {each.reason}" for each in self.skipped)
            raise InputError(f"no GPU can be used: {reasons or 'the driver sees none'}")

    def capacity(self) -> dict[str, int]:
        """Slices by healthy GPU."""
        return {uuid: card.slice_count for uuid, card in self.cards.items() if not card.fault}

    def limit_container(self, cgroup_root: Path, runtime_id: str, quota_bytes: Mapping[str, int]) -> None:
        """Has the driver hold a container to its quotas too, where it can. That binds static programs."""
        self._containers_to_limit.append((cgroup_root, runtime_id, quota_bytes))

    async def run(self, on_sample: Callable[[], None], on_change: Callable[[], None]) -> None:
        """Calls these in the event loop: `on_change` when a card comes or its health changes."""
        loop, stop = asyncio.get_running_loop(), threading.Event()
        crashed: asyncio.Future[None] = loop.create_future()

        def watch() -> None:
            try:
                while not stop.is_set():
                    before = self.capacity()
                    self._poll()
                    loop.call_soon_threadsafe(on_sample)
                    if self.capacity() != before:
                        loop.call_soon_threadsafe(on_change)
            except Exception as error:
                with contextlib.suppress(RuntimeError):  # the loop has closed
                    loop.call_soon_threadsafe(crashed.set_exception, error)

        threading.Thread(target=watch, name="nvml", daemon=True).start()
        try:
            await crashed
        finally:
            stop.set()

    def _poll(self) -> None:
        if event := self._nvml.wait_for_xid(SAMPLE_INTERVAL_S):
            uuid, xid = event
            if xid in HARMLESS_XIDS:
                log.info("%s reported Xid %d, which does not blame the card", uuid, xid)
            else:
                self._xids.setdefault(uuid, xid)
        while self._containers_to_limit:
            self._limit(*self._containers_to_limit.popleft())
        if self.skipped:
            self._discover()
        now_ns = time.monotonic_ns()
        self.cards = {uuid: self._sample(card, now_ns - self.sampled_ns) for uuid, card in self.cards.items()}
        self.sampled_ns = now_ns

    def _sample(self, card: Card, elapsed_ns: int) -> Card:
        fault = f"it reported Xid {self._xids[card.uuid]}" if card.uuid in self._xids else None
        try:
            used_bytes, utilisation = self._nvml.sample(card.uuid)
            card = replace(card, used_bytes=used_bytes, busy_ns=card.busy_ns + int(utilisation * elapsed_ns))
        except CardError as error:
            fault = fault or str(error)
        if fault != card.fault:
            log.warning(
                "GPU %d (%s) is %s", card.index, card.uuid, f"unhealthy: {fault}" if fault else "well"
            )
        return replace(card, fault=fault, processes=self._nvml.processes(card.uuid))

    def _limit(self, cgroup_root: Path, runtime_id: str, quota_bytes: Mapping[str, int]) -> None:
        if folder := cgroups.find_folder(cgroup_root, runtime_id):
            for uuid in quota_bytes.keys() & self.cards.keys():
                self._nvml.limit_cgroup(uuid, folder, quota_bytes[uuid])
        else:
            log.info(
                "container %s has no cgroup under %s, so the driver gets no limit", runtime_id, cgroup_root
            )

    def _discover(self) -> set[int | str]:
        """Adopts the cards that we lack. Returns every index and UUID seen."""
        skipped, seen = [], set[int | str]()
        for index in range(self._nvml.count()):
            seen.add(index)
            try:
                uuid = self._nvml.uuid(index)
                seen.add(uuid)
                if uuid not in self.cards:
                    self._adopt(index, uuid)
            except CardError as error:
                if all(card.index != index for card in self.cards.values()):
                    skipped.append(Skipped(index, str(error)))
        for each in skipped:
            if each not in self.skipped:
                log.warning("GPU %d is skipped: %s", each.index, each.reason)
        self.skipped = skipped
        return seen

    def _adopt(self, index: int, uuid: str) -> None:
        include, exclude = self._choice.include, self._choice.exclude
        if is_named(index, uuid, exclude) or (include and not is_named(index, uuid, include)):
            raise CardError("the configuration leaves it out")
        card = self._nvml.adopt(index, uuid)
        self.cards = self.cards | {uuid: card}
        log.info("GPU %d (%s, %s) has %d slices", index, card.model, uuid, card.slice_count)

    def _check_names(self, seen: set[int | str]) -> None:
        # Not an error: one file serves many nodes.
        for name in {*(self._choice.include or ()), *self._choice.exclude} - seen:
            log.warning("the configuration names GPU %s, which this node does not have", name)
