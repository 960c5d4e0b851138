"""What a pod needs of a node, in placement's terms, and the plan that follows from where it was put."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import NamedTuple

from fairslice.core.allocation.plans import Place
from fairslice.core.errors import InputError, quoted
from fairslice.core.placement.model import WHOLE_PPM, GpuType, Placement, Request
from fairslice.core.requests.pods import Pod, peak
from fairslice.core.requests.request import (
    EXACT,
    GANG,
    MAX_GPUS_PER_CONTAINER,
    PREFIX,
    RESOURCE,
    container_values,
    parse_count,
    parse_place,
    parse_ratio,
    parse_settings,
)

MAX_GANG_SIZE = 10_000

# An empty set would accept every card.
_NO_MODEL, NO_SIZE = frozenset({""}), frozenset({0})


@dataclass(frozen=True)
class Demand:
    parts: tuple[Request, ...]  # the first also carries the pod's CPU and host memory
    containers: tuple[tuple[str, ...], ...]  # of each part; none for a pod with no GPU
    time_shares: dict[str, float]  # by container, where one is stated

    def places(self, placements: Sequence[Placement], sizes: Mapping[str, int] = {}) -> tuple[Place, ...]:
        """`sizes` has the slices of the node's GPUs."""
        return tuple(
            Place(
                containers=names,
                gpus=each.gpus,
                slices=min(each.request.slices_on(sizes.get(gpu, 0)) for gpu in each.gpus),
                time_ppm=each.request.time_ppm,
                fraction_ppm=each.request.fraction_ppm or None,
            )
            for names, each in zip(self.containers, placements, strict=False)
        )


def demand_of(pod: Pod, cards: Collection[GpuType], cpu_milli: int = 0, host_memory_mib: int = 0) -> Demand:
    """`cards` are the kinds that the cluster has."""
    asking = [name for name, container in pod.containers.items() if container.slice_count]
    requests = {name: _container_request(pod, name, cards) for name in asking}
    if pod.has_init_request:
        parts = {tuple(asking): _on_one_gpu(pod, requests, cards)}
    else:  # the largest first, while it has the most choice
        by_size = sorted(asking, key=lambda name: -requests[name].slices)
        parts = {(name,): requests[name] for name in by_size}
    first, *rest = parts.values() or [Request(gpus=0)]
    return Demand(
        (first._replace(cpu_milli=cpu_milli, host_memory_mib=host_memory_mib), *rest),
        tuple(parts),
        {name: each.time_ppm / WHOLE_PPM for name, each in requests.items() if each.time_ppm is not None},
    )


def _container_request(pod: Pod, name: str, cards: Collection[GpuType]) -> Request:
    first = next((each for each, container in pod.containers.items() if container.kind == "app"), None)
    values = container_values(pod.annotations, name, pod.containers, name == first)
    time, place, count = parse_settings(values, PREFIX), parse_place(values), pod.containers[name].slice_count
    usable = [card for card in cards if place.accepts(card.model)]
    whole_cards = [card for card in usable if card.is_whole]
    gpus, sizes, fraction_ppm = place.gpus or 1, frozenset[int](), 0
    if count % gpus:
        raise InputError(
            f"{RESOURCE} of container {name} is {count}, which {gpus} GPUs cannot share equally: "
            f"write a multiple of {gpus}"
        )
    if place.fraction and (EXACT in pod.labels or pod.has_init_request):
        part = Request(fraction_ppm=round(place.fraction * WHOLE_PPM))
        fitting = {card.slices for card in whole_cards if part.slices_on(card.slices) * gpus == count}
        sizes = frozenset(fitting) or NO_SIZE
    elif place.fraction:
        fraction_ppm = round(place.fraction * WHOLE_PPM)
    elif not place.gpus and all(count > card.slices for card in usable):
        # More than any card has means whole GPUs, as it does on a node with no controller.
        whole = [
            card.slices
            for card in whole_cards
            if count % card.slices == 0 and count <= MAX_GPUS_PER_CONTAINER * card.slices
        ]
        if whole:
            gpus, sizes = count // max(whole), frozenset({max(whole)})
    return Request(
        gpus=gpus,
        slices=count // gpus,
        time_ppm=None if time.time_share is None else round(time.time_share * WHOLE_PPM),
        models=(frozenset(card.model for card in usable) or _NO_MODEL) if place.models else frozenset(),
        card_slices=sizes,
        latency_sensitive=time.latency_sensitive,
        fraction_ppm=fraction_ppm,
        needs_nvlink=place.needs_nvlink and gpus > 1,
    )


def _on_one_gpu(pod: Pod, requests: Mapping[str, Request], cards: Collection[GpuType]) -> Request:
    """The kubelet hands an init container's slices on to later containers, which ties all to its GPU."""
    if any(request.gpus > 1 for request in requests.values()):
        raise InputError(
            "a pod whose init container asks for a GPU can have only one GPU: ask for one, or for none in "
            "the init container"
        )
    each, kinds = requests.values(), [pod.containers[name].kind for name in requests]
    slices = peak(zip((request.slices for request in each), kinds, strict=True))
    usable = [card for card in cards if all(request.accepts(card) for request in each)]
    time_ppm = None
    if any(request.time_ppm is not None for request in each):
        # A share that is not stated is largest on the smallest card.
        smallest = min((card.slices for card in usable if card.slices >= slices), default=slices)
        time_ppm = peak(zip((request.time_ppm_on(smallest) for request in each), kinds, strict=True))
        if time_ppm > WHOLE_PPM:
            raise InputError(
                "the pod's containers share the GPU of its init container, and their time shares add up to "
                f"{time_ppm / WHOLE_PPM:.3g}: lower them to 1 together"
            )
    choosy = any(request.models or request.card_slices for request in each)
    return Request(
        slices=slices,
        time_ppm=time_ppm,
        models=(frozenset(card.model for card in usable) or _NO_MODEL) if choosy else frozenset(),
        card_slices=frozenset(card.slices for card in usable if choosy),
        latency_sensitive=any(request.latency_sensitive for request in each),
    )


def parse_gang(labels: Mapping[str, str], annotations: Mapping[str, str]) -> tuple[str, int] | None:
    name, size = labels.get(GANG), parse_count(annotations, "", PREFIX + "gang-size", MAX_GANG_SIZE)
    if bool(name) != bool(size):
        raise InputError(
            f"a gang needs both the label {GANG} and the annotation {PREFIX}gang-size: add the other"
        )
    return (name, size) if name and size else None


class WorkProgress(NamedTuple):
    """What a pod says of the work that its eviction would lose."""

    done: float = 0
    checkpoint_s: float | None = None


def parse_progress(annotations: Mapping[str, str]) -> WorkProgress:
    done, key = parse_ratio(annotations, "", PREFIX + "progress", 0) or 0, PREFIX + "checkpoint-time"
    if key not in annotations:
        return WorkProgress(done)
    try:
        moment = datetime.fromisoformat(annotations[key].strip())
    except ValueError:
        moment = None
    if not moment or not moment.tzinfo:
        raise InputError(f"{key} is {quoted(annotations[key])}: write it like 2030-01-31T17:00:00Z")
    return WorkProgress(done, moment.timestamp())
