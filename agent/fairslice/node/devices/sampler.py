"""The process that reads NVML for the agent, started as `python -m fairslice.node.devices.sampler`.

It is apart because a call to NVML may hang or crash, and because only the end of a process lets go of the
driver and of its library. Its stdin is a socket to the agent.
"""

import contextlib
import itertools
import os
import pickle
import socket
import struct
import sys
import threading
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import NoReturn

from fairslice.core.devices.gpus import Gpu, Skipped, is_chosen
from fairslice.core.devices.health import Examination
from fairslice.core.devices.links import NO_LINKS
from fairslice.gpu.driver_files import DriverError
from fairslice.gpu.mig import NO_INSTANCES
from fairslice.gpu.nvml import GpuError, Nvml
from fairslice.node.devices.cgroups import CgroupLimits
from fairslice.node.devices.samples import LENGTH, Sample, SamplerConfig, frame
from fairslice.service.logs import log_as

# A card that shows no sign of trouble is examined, and one at rest is read in full, only at one sample in
# this many.
EXAMINE_EVERY = 3
# Links can fail, and switches join their GPUs only once NVIDIA's fabric manager has started.
READ_LINKS_EVERY = 20 * EXAMINE_EVERY


class Sampler:
    def __init__(self, agent: socket.socket) -> None:
        self._agent, self._heard = agent, agent.makefile("rb")
        self._sampler_config = self._hear()
        self._indexes = dict(self._sampler_config.indexes)
        self._cards: dict[str, Gpu] = {}
        self._skipped: list[Skipped] = []

    def run(self) -> None:
        threading.Thread(target=self._listen, daemon=True).start()
        try:
            nvml = Nvml(self._sampler_config.library, self._sampler_config.integrated_fraction)
        except DriverError as error:
            self._agent.sendall(frame(error))
            return
        limits = CgroupLimits(nvml.limit_cgroup)
        examinations: dict[str, Examination] = {}
        xids: Mapping[str, Counter[int]] = {}
        cards: list[Gpu] = []
        linked: set[str] = set()
        for serial in itertools.count():
            partitioned = any(card.instance for card in self._cards.values())
            if self._skipped or partitioned or nvml.count() != len(self._cards):
                self._discover(nvml)
            if serial % READ_LINKS_EVERY == 0 or self._cards.keys() != linked:
                links, linked, cards = nvml.links(self._cards.values()), set(self._cards), []
                self._cards = {
                    uuid: replace(card, links=links.get(card.index, NO_LINKS))
                    for uuid, card in self._cards.items()
                }
            limits.keep(self._sampler_config.limits)
            if serial % EXAMINE_EVERY == 0:
                cards, examinations = [], {}
            cards = self._read(nvml, {card.uuid: card for card in cards}, xids)
            examinations = {card.uuid: _examine(nvml, card, examinations.get(card.uuid)) for card in cards}
            self._agent.sendall(frame(Sample(nvml.driver_version, cards, examinations, self._skipped)))
            xids = nvml.gather_xids(self._sampler_config.interval_s)

    def _read(self, nvml: Nvml, last: Mapping[str, Gpu], xids: Mapping[str, Counter[int]]) -> list[Gpu]:
        return [
            last[uuid]
            if uuid in last and uuid not in xids and nvml.is_at_rest(last[uuid])
            else nvml.sample(card, xids.get(uuid, {}))
            for uuid, card in self._cards.items()
        ]

    def _listen(self) -> NoReturn:
        while True:
            self._sampler_config = self._hear()

    def _hear(self) -> SamplerConfig:
        try:
            (length,) = LENGTH.unpack(self._heard.read(LENGTH.size))
            sampler_config: SamplerConfig = pickle.loads(self._heard.read(length))
        except (OSError, EOFError, struct.error, pickle.UnpicklingError):
            os._exit(0)  # the agent has gone, and the other thread may be stuck in NVML
        return sampler_config

    def _discover(self, nvml: Nvml) -> None:
        """Adopts the cards that we lack, and the MIG instances that there are now."""
        self._skipped = []
        for index in range(nvml.count()):
            uuid = None
            try:
                uuid = nvml.uuid(index)
                if uuid not in self._cards:
                    index = self._pin(uuid, index)
                    self._adopt(nvml, index, uuid)
            except GpuError as error:
                model = nvml.model(uuid) if uuid else None
                self._skipped.append(Skipped(index, str(error), uuid, error.examination, model))

    def _pin(self, uuid: str, index: int) -> int:
        """NVML renumbers the cards when one is lost, and the configuration may name them by number."""
        taken = self._indexes.values()
        return self._indexes.setdefault(uuid, max(taken) + 1 if index in taken else index)

    def _adopt(self, nvml: Nvml, index: int, uuid: str) -> None:
        if not is_chosen(index, uuid, self._sampler_config.include, self._sampler_config.exclude):
            raise GpuError("the configuration leaves it out")
        instances = nvml.adopt_instances(index, uuid) if self._sampler_config.mig else None
        found = [nvml.adopt(index, uuid)] if instances is None else instances
        others = [card for card in self._cards.values() if card.whole_uuid != uuid]
        self._cards = {card.uuid: card for card in others + found}
        if not found:
            raise GpuError(NO_INSTANCES)


def _examine(nvml: Nvml, card: Gpu, last: Examination | None) -> Examination:
    if last and not (last.defect or card.xids or card.used_bytes is None):
        return last
    return nvml.examine(card.whole_uuid)


if __name__ == "__main__":
    log_as("sampler")
    control = socket.socket(fileno=sys.stdin.fileno())
    control.setblocking(True)
    with contextlib.suppress(ConnectionError):
        Sampler(control).run()
    os._exit(0)  # the listening thread holds the socket's reader
