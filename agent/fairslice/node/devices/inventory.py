"""The node's GPUs, and why any of them takes no new containers. All is answered from memory."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

from fairslice.core.devices.gpus import Gpu, Outage, Sensors, Skipped, is_chosen, is_named
from fairslice.core.devices.health import Examination, Health
from fairslice.core.devices.host_memory import host_memory_caution
from fairslice.core.devices.injection import InjectionStatus
from fairslice.core.devices.maintenance import CORDON, Maintenance
from fairslice.core.units import SECOND
from fairslice.gpu import host_driver, mps
from fairslice.node.config import AgentConfig
from fairslice.node.devices.cgroups import CgroupLimit
from fairslice.node.devices.driver_finder import DriverFinder
from fairslice.node.devices.sampler_supervisor import SamplerSupervisor
from fairslice.node.devices.samples import Sample, SamplerConfig
from fairslice.node.state.records import GpuRecord, KnownGpu
from fairslice.node.state.store import Store

log = logging.getLogger(__name__)

SAMPLE_INTERVAL_S = 1.0
# After this long without a sample, readings are unknown. The cards stay in service as they were.
SILENT_NS = 4 * SECOND
# How often a node with no GPU on its PCI bus is searched for a driver all the same.
IDLE_RETRY_S = 60.0


class Inventory:
    def __init__(self, config: AgentConfig, store: Store) -> None:
        self.cards: dict[str, Gpu] = {}
        self.skipped: list[Skipped] = []
        self.driver = SamplerSupervisor(
            DriverFinder(config, store.state_dir), self._sampler_config, self._hear
        )
        self.driver_version = ""
        # By GPU: free slices that are not offered, because memory outside any quota has taken their place.
        self.withheld_slices = Counter[str]()
        # By GPU: memory that is to be withheld too, for the self-test of loans and for loans that are stuck.
        self.set_aside_bytes = Counter[str]()
        self.own_pids: set[int] = set()  # of the agent's processes that use a GPU
        self.sampled_ns = self.heard_ns = time.monotonic_ns()  # the second counts failures too
        self.settled = asyncio.Event()  # the driver has answered, failed, or been silent for too long
        self._choice, self._store = config.gpus, store
        self._mig, self._sharing_of, self._named = config.mig, config.sharing_of, config.named_gpus
        self._integrated_fraction = config.integrated_memory_fraction
        self._news = asyncio.Event()
        self._on_change: Callable[[], None] = lambda: None
        self._offered: object = None
        self._conflicts: Mapping[str, str] = {}
        self._of_other_api = frozenset[str]()
        self._limits: frozenset[CgroupLimit] = frozenset()
        self.injection = InjectionStatus()

        self._record = record = store.read(GpuRecord) or GpuRecord(version=1, boot_id=store.boot_id)
        self.health = Health(config.probation_seconds, record.faults)
        self.had_cards = bool(record.cards)
        self._expects_gpus = bool(config.driver_root) or self.had_cards or host_driver.has_gpu()
        if not self._expects_gpus:
            self.driver.longest_retry_s = IDLE_RETRY_S
        self.maintenance = record.maintenance
        self.driver.release(record.maintenance.release_driver)
        self._indexes: dict[str, int] = {}
        if record.boot_id == store.boot_id:
            self._indexes = dict(record.indexes)
            self.cards = {
                card.uuid: Gpu(**dict(card))
                for card in record.cards
                if is_chosen(
                    card.index,
                    card.instance.parent if card.instance else card.uuid,
                    config.gpus.include,
                    config.gpus.exclude,
                )
            }
        else:
            for gpu in record.faults:
                self.health.serviced(gpu)

    @property
    def answering(self) -> bool:
        """Whether the readings are current."""
        attached = self.driver_version and not self.driver.problem
        return bool(attached) and time.monotonic_ns() - self.sampled_ns < SILENT_NS

    @property
    def is_idle(self) -> bool:
        """The node has no GPU, so nothing is wrong with it."""
        return not (self._expects_gpus or self.cards) and bool(self.driver.problem)

    def capacity(self) -> dict[str, int]:
        """Slices by GPU in service."""
        return {uuid: card.slice_count for uuid, card in self.cards.items() if not card.fault}

    def maintain(self, maintenance: Maintenance) -> None:
        before, self.maintenance = self.maintenance.cordoned, maintenance
        for uuid, card in self.cards.items():
            was, stays = (
                is_named(card.index, card.whole_uuid, each) for each in (before, maintenance.cordoned)
            )
            if was and not stays:
                self.health.serviced(uuid)
        self.driver.release(maintenance.release_driver)
        self.judge()

    def yield_to(self, conflicts: Mapping[str, str]) -> None:
        """`conflicts` is by GPU, and says who else has it."""
        if conflicts != self._conflicts:
            self._conflicts = conflicts
            self.judge()

    def leave_to_other_api(self, gpus: frozenset[str]) -> None:
        """Containers have these through the API that the node used before."""
        if gpus != self._of_other_api:
            self._of_other_api = gpus
            self.judge()

    def note_injection(self, status: InjectionStatus) -> None:
        if status != self.injection:
            self.injection = status
            self.judge()

    def limit_containers(self, limits: frozenset[CgroupLimit]) -> None:
        if limits != self._limits:
            self._limits = limits
            self.driver.rebrief()

    async def run(self, on_sample: Callable[[], None], on_change: Callable[[], None]) -> None:
        """`on_sample` is called even while NVML is silent; `on_change` when what is in service changes."""
        self._on_change = on_change
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self.driver.run())
            while True:
                try:
                    async with asyncio.timeout(SILENT_NS / SECOND):
                        await self._news.wait()
                except TimeoutError:
                    self.judge()
                self._news.clear()
                self.settled.set()
                on_sample()

    def _sampler_config(self, library: Path | None) -> SamplerConfig:
        return SamplerConfig(
            library,
            self._choice.include,
            self._choice.exclude,
            self._mig,
            self._indexes,
            self._limits,
            SAMPLE_INTERVAL_S,
            self._integrated_fraction,
        )

    def _hear(self, sample: Sample | None) -> None:
        if sample:
            self._take(sample)
        self.heard_ns = time.monotonic_ns()
        self.judge()
        self._news.set()

    def _take(self, sample: Sample) -> None:
        now_ns = time.monotonic_ns()
        elapsed_ns = now_ns - self.sampled_ns if self.answering else 0
        # A card that is in sight and unfit, or has been partitioned anew, has left. Any other stays.
        in_sight = {each.uuid for each in sample.skipped if not each.examination}
        in_sight |= {card.whole_uuid for card in sample.cards}
        cards = {
            uuid: _unread(card)
            for uuid, card in self.cards.items()
            if uuid in sample.examinations or card.whole_uuid not in in_sight
        }
        for card in map(self._as_shared, sample.cards):
            if (last := cards.get(card.uuid)) is None:
                log.info("%s, %s, has %d slices", card, card.model, card.slice_count)
                if caution := host_memory_caution(card):
                    log.warning("%s %s", *caution)
                last = replace(card, xids={})
            for xid in card.xids.keys() - last.xids.keys():
                log.info("%s reported Xid %d", card, xid)
            busy_ns = last.busy_ns + int((card.sensors.busy_ratio or 0) * elapsed_ns)
            xids = Counter(last.xids) + Counter(card.xids) if card.xids else last.xids
            cards[card.uuid] = replace(card, fault=last.fault, outage=last.outage, busy_ns=busy_ns, xids=xids)
        fresh_xids = {card.uuid: card.xids for card in sample.cards}
        for uuid, card in cards.items():
            examination = sample.examinations.get(uuid) or _examine_missing(card, sample.skipped)
            self.health.observe(uuid, examination, fresh_xids.get(uuid, ()), now_ns / SECOND)

        self.cards = dict(sorted(cards.items(), key=lambda item: item[1].index))
        self._indexes |= {card.whole_uuid: card.index for card in sample.cards}
        self._indexes |= {each.uuid: each.index for each in sample.skipped if each.uuid}
        self._note_skipped(sample)
        self.driver_version, self.sampled_ns = sample.driver_version, now_ns

    def _as_shared(self, card: Gpu) -> Gpu:
        if (sharing := self._sharing_of(card)) == "turns":
            return card
        return card.beside_server(sharing, next(filter(mps.is_server, card.processes or ()), None))

    def _note_skipped(self, sample: Sample) -> None:
        ours = {card.index for card in self.cards.values()}
        skipped = [each for each in sample.skipped if each.uuid or each.index not in ours]
        for each in skipped:
            if each not in self.skipped:
                log.warning("GPU %d is skipped: %s", each.index, each.reason)
        self.skipped = skipped
        if not self.driver_version:  # not an error: one file serves many nodes
            seen = {*self._indexes, *self._indexes.values(), *(each.index for each in skipped)}
            for name in self._named - seen:
                log.warning("the configuration names GPU %s, which this node does not have", name)

    def judge(self) -> None:
        """Brings each card's outage up to date, and the record on disk."""
        cards, answering = {}, self.answering
        for uuid, card in self.cards.items():
            outage, fault = self._outage(card)
            if fault != card.fault:
                log.warning("%s is %s", card, f"out of service: {fault}" if fault else "in service again")
                card = replace(card, fault=fault, outage=outage)
            if not answering:
                self.health.interrupt(uuid)
            cards[uuid] = card if answering else _unread(card)
        self.cards = cards
        if (offered := (self.capacity(), set(cards), self._store.disk.problem)) != self._offered:
            self._offered = offered
            self._on_change()
        record = GpuRecord(
            version=1,
            boot_id=self._store.boot_id,
            cards=[KnownGpu.model_validate(card, from_attributes=True) for card in cards.values()],
            indexes=self._indexes,
            faults=self.health.faults,
            maintenance=self.maintenance,
        )
        if record != self._record:
            self._record = record
            self._store.write_soon(record)

    def _outage(self, card: Gpu) -> tuple[Outage, str] | tuple[None, None]:
        if self.driver.released:
            return "driver", f"the agent has let go of the driver, as {self.maintenance.asker} asks"
        if fault := self.health.faults.get(card.uuid):
            return "hardware", fault.cause
        if self.driver.problem or self.maintenance.release_driver:
            return (
                "driver",
                "the driver is not running" if self.driver.problem else "the driver is being let go",
            )
        if is_named(card.index, card.whole_uuid, self.maintenance.cordoned):
            return "cordon", f"it is named in the node's annotation {CORDON}"
        if self.injection.problem:
            return "injection", self.injection.problem
        if card.uuid in self._conflicts:
            return "rival", self._conflicts[card.uuid]
        if problem := self._store.disk.problem:
            return "disk", problem
        if card.uuid in self._of_other_api:
            return "api", "the node has changed its API, and waits for containers of the old one to end"
        return None, None


def _examine_missing(card: Gpu, skipped: list[Skipped]) -> Examination:
    """It is lost, unless it may be one that NVML has merely failed to open or describe."""
    own = [each.examination for each in skipped if each.uuid == card.whole_uuid and each.examination]
    nameless = [each.examination for each in skipped if not each.uuid and each.examination]
    doubtful = [each for each in nameless if not each.defect]
    return next(iter(own + doubtful), Examination("the driver no longer finds it"))


def _unread(card: Gpu) -> Gpu:
    return replace(card, used_bytes=None, processes=None, sensors=Sensors())
