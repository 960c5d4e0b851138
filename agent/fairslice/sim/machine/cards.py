"""The cards of a simulated machine: as people describe them, and as the ledger holds them."""

import re
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from fairslice.core.errors import InputError
from fairslice.core.units import GIB, MIB, parse_bytes
from fairslice.sim.machine import ledger

MAX_MINOR = 254  # the driver keeps 255 for nvidiactl


class Instance(NamedTuple):
    """A MIG instance."""

    sevenths: int  # of its card's multiprocessors
    memory_bytes: int


@dataclass(frozen=True)
class Card:
    memory_bytes: int
    reserved_bytes: int = 256 * MIB  # kept by the driver
    context_bytes: int = 300 * MIB  # taken by each CUDA context
    name: str = "Simulated GPU"
    mig: bool = False  # MIG mode, even with no instances
    instances: tuple[Instance, ...] = ()
    cgroup_limits: bool = False  # whether the driver can limit a cgroup's memory
    minor: int | None = None  # of its device file; by default its index
    numa_node: int = 0
    nvlink_group: int = 0  # cards with the same one, but 0, are joined each to each
    # Not 0 if they are joined by switches: 1 for this machine's own, or else a clique that spans machines.
    clique: int = 0

    def __post_init__(self) -> None:
        if not 0 <= self.reserved_bytes < self.memory_bytes < 2**50:
            raise InputError(
                f"a card of {self.memory_bytes} bytes is impossible: it must be larger than the driver's "
                f"reserve of {self.reserved_bytes} bytes and smaller than 1Pi, like 16Gi"
            )
        if self.context_bytes < 0:
            raise InputError(f"a context cannot take {self.context_bytes} bytes")
        if self.minor is not None and not 0 <= self.minor <= MAX_MINOR:
            raise InputError(f"a card's minor number is 0 to {MAX_MINOR}, not {self.minor}")
        if not all(0 <= each < 256 for each in (self.numa_node, self.nvlink_group, self.clique)):
            raise InputError("a card's NUMA node, NVLink group and clique are from 0 to 255")
        if self.instances and not (
            min(min(instance) for instance in self.instances) > 0
            and sum(instance.sevenths for instance in self.instances) <= 7
            and sum(instance.memory_bytes for instance in self.instances) <= self.memory_bytes
        ):
            raise InputError("a card's MIG instances can have 7 sevenths, and its memory, between them")
        if len(self.name.encode()) > ledger.MAX_NAME_BYTES:
            raise InputError(f"the card name {self.name!r} is longer than {ledger.MAX_NAME_BYTES} bytes")


def parse_cards(text: str) -> list[Card]:
    """Reads a list such as `2x16Gi,1x24Gi`, `16Gi`, with MIG instances `40Gi:3g.20Gi+1g.5Gi`, or with NVLink
    `8x80Gi/2` or `8x80Gi/switch`."""
    cards: list[Card] = []
    for group in text.split(","):
        match = re.fullmatch(r"\s*(?:([0-9]{1,9})x)?([^x:/\s]+)(?::([^/\s]+))?(?:/(\S+))?\s*", group)
        if not match:
            raise InputError(f"{group!r} does not describe cards: write COUNTxSIZE, like 2x16Gi")
        count = int(match[1] or 1)
        if count == 0:
            raise InputError(f"{group!r} asks for no cards: the count must be at least 1")
        _check_count(len(cards) + count)
        card = Card(parse_bytes(match[2]), instances=_parse_instances(match[3]) if match[3] else ())
        cards += _linked(card, count, match[4], len(cards) + 1) if match[4] else [card] * count
    return cards


def _linked(card: Card, count: int, links: str, first_group: int) -> list[Card]:
    """Of four cards or more, the second half are in NUMA node 1."""
    sizes = {str(size): size for size in range(2, count + 1) if count % size == 0} | {"switch": count}
    if links not in sizes:
        raise InputError(
            f"NVLink cannot join {count} cards as {links!r}: write one of {', '.join(sizes)} after the /"
        )
    return [
        replace(
            card,
            numa_node=2 * index // count if count >= 4 else 0,
            nvlink_group=first_group + index // sizes[links],
            clique=int(links == "switch"),
        )
        for index in range(count)
    ]


def _parse_instances(text: str) -> tuple[Instance, ...]:
    if not re.fullmatch(r"[1-7]g\.[^+]+(\+[1-7]g\.[^+]+)*", text):
        raise InputError(f"{text!r} does not describe MIG instances: write them like 3g.20Gi+1g.5Gi")
    return tuple(Instance(int(each[0]), parse_bytes(each[3:])) for each in text.split("+"))


def _check_count(count: int) -> None:
    if not 1 <= count <= ledger.MAX_CARDS:
        raise InputError(
            f"a simulated machine has 1 to {ledger.MAX_CARDS} cards and MIG instances, not {count}"
        )


def specs_of(cards: Sequence[Card], place: str) -> list[ledger.CardSpec]:
    """The cards, then all their MIG instances. The UUIDs follow from `place`."""
    _check_count(len(cards) + sum(len(card.instances) for card in cards))
    whole = [_spec(place, index, card) for index, card in enumerate(cards)]
    if len({spec.minor for spec in whole}) < len(whole):
        raise InputError("two cards have the same minor number")
    return whole + [
        spec for index, card in enumerate(cards) for spec in _instance_specs(whole[index], index, card)
    ]


def _spec(place: str, index: int, card: Card) -> ledger.CardSpec:
    return ledger.CardSpec(
        memory_bytes=card.memory_bytes,
        reserved_bytes=card.reserved_bytes,
        context_bytes=card.context_bytes,
        minor=index if card.minor is None else card.minor,
        numa_node=card.numa_node,
        nvlink_group=card.nvlink_group,
        clique=card.clique,
        mig=card.mig or bool(card.instances),
        cgroup_limits=card.cgroup_limits,
        uuid=tuple(uuid.uuid5(uuid.NAMESPACE_URL, f"{place}#{index}").bytes),
        name=card.name.encode(),
    )


def _instance_specs(parent: ledger.CardSpec, index: int, card: Card) -> Iterator[ledger.CardSpec]:
    for number, (sevenths, memory_bytes) in enumerate(card.instances, 1):
        name = f"{card.name} MIG {sevenths}g.{round(memory_bytes / GIB)}gb"
        yield ledger.CardSpec(
            memory_bytes=memory_bytes,
            context_bytes=card.context_bytes,
            minor=parent.minor,
            instance_id=number,
            parent=index,
            sevenths=sevenths,
            capability=3 + 135 * parent.minor + 9 * number,  # as the driver numbers them
            uuid=tuple(uuid.uuid5(uuid.UUID(bytes=bytes(parent.uuid)), str(number)).bytes),
            name=name.encode()[: ledger.MAX_NAME_BYTES],
        )
