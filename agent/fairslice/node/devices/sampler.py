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
from typing import NoReturn

from fairslice.core.devices.gpus import Card, Skipped, is_chosen
from fairslice.core.devices.health import Examination
from fairslice.gpu.driver_files import DriverError
from fairslice.gpu.mig import NO_INSTANCES
from fairslice.gpu.nvml import CardError, Nvml
from fairslice.node.devices.cgroups import CgroupLimits
from fairslice.node.devices.samples import LENGTH, Brief, Sample, frame
from fairslice.service.logs import log_as

# A card that shows no sign of trouble is examined, and one at rest is read in full, only at one sample in
# this many.
EXAMINE_EVERY = 3


class Sampler:
    def __init__(self, agent: socket.socket) -> None:
        self._agent, self._heard = agent, agent.makefile("rb")
        self._brief = self._hear()
        self._indexes = dict(self._brief.indexes)
        self._cards: dict[str, Card] = {}
        self._skipped: list[Skipped] = []

    def run(self) -> None:
        threading.Thread(target=self._listen, daemon=True).start()
        try:
            nvml = Nvml(self._brief.library, self._brief.integrated_fraction)
        except DriverError as error:
            self._agent.sendall(frame(error))
            return
        limits = CgroupLimits(nvml.limit_cgroup)
        examinations: dict[str, Examination] = {}
        xids: Mapping[str, Counter[int]] = {}
        cards: list[Card] = []
        for serial in itertools.count():
            partitioned = any(card.instance for card in self._cards.values())
            if self._skipped or partitioned or nvml.count() != len(self._cards):
                self._discover(nvml)
            limits.keep(self._brief.limits)
            if serial % EXAMINE_EVERY == 0:
                cards, examinations = [], {}
            cards = self._read(nvml, {card.uuid: card for card in cards}, xids)
            examinations = {card.uuid: _examine(nvml, card, examinations.get(card.uuid)) for card in cards}
            self._agent.sendall(frame(Sample(nvml.driver_version, cards, examinations, self._skipped)))
            xids = nvml.gather_xids(self._brief.interval_s)

    def _read(self, nvml: Nvml, last: Mapping[str, Card], xids: Mapping[str, Counter[int]]) -> list[Card]:
        return [
            last[uuid]
            if uuid in last and uuid not in xids and nvml.is_at_rest(last[uuid])
            else nvml.sample(card, xids.get(uuid, {}))
            for uuid, card in self._cards.items()
        ]

    def _listen(self) -> NoReturn:
        while True:
            self._brief = self._hear()

    def _hear(self) -> Brief:
        try:
            (length,) = LENGTH.unpack(self._heard.read(LENGTH.size))
            brief: Brief = pickle.loads(self._heard.read(length))
        except (OSError, EOFError, struct.error, pickle.UnpicklingError):
            os._exit(0)  # the agent has gone, and the other thread may be stuck in NVML
        return brief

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
            except CardError as error:
                model = nvml.model(uuid) if uuid else None
                self._skipped.append(Skipped(index, str(error), uuid, error.examination, model))

    def _pin(self, uuid: str, index: int) -> int:
        """NVML renumbers the cards when one is lost, and the configuration may name them by number."""
        taken = self._indexes.values()
        return self._indexes.setdefault(uuid, max(taken) + 1 if index in taken else index)

    def _adopt(self, nvml: Nvml, index: int, uuid: str) -> None:
        if not is_chosen(index, uuid, self._brief.include, self._brief.exclude):
            raise CardError("the configuration leaves it out")
        instances = nvml.adopt_instances(index, uuid) if self._brief.mig else None
        found = [nvml.adopt(index, uuid)] if instances is None else instances
        others = [card for card in self._cards.values() if card.whole_uuid != uuid]
        self._cards = {card.uuid: card for card in others + found}
        if not found:
            raise CardError(NO_INSTANCES)


def _examine(nvml: Nvml, card: Card, last: Examination | None) -> Examination:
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
