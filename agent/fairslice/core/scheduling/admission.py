"""What the webhook makes of a new pod: every request becomes slices, or is refused with cause and cure."""

from collections import Counter
from collections.abc import Collection, Mapping
from fnmatch import fnmatchcase

from fairslice.core.ecosystem import kai
from fairslice.core.errors import InputError, quoted
from fairslice.core.placement.model import WHOLE_PPM, GpuType, Request
from fairslice.core.pool_specs.policy import PoolPolicy
from fairslice.core.requests.memory import LIMIT, RESIZE, parse_memory
from fairslice.core.requests.mutable_pod import DEFAULT_SCHEDULER, NVIDIA_GPU, MutablePod
from fairslice.core.requests.pods import Container, Pod
from fairslice.core.requests.request import (
    EXACT,
    GPU_POD,
    LABELS,
    MEMORY_RESOURCE,
    POD_WIDE_KEYS,
    POOL,
    PREFIX,
    RESOURCE,
    SCHEDULER,
    PlaceRequest,
    parse_place,
    parse_preemptible,
    parse_settings,
    refuse_unknown,
)
from fairslice.core.scheduling.demand import demand_of, parse_gang, parse_progress
from fairslice.core.units import MIB, SLICE_BYTES, format_bytes, parse_quantity, slices_for

# Well above the largest card. More than this is a mistake of units, whatever nodes may come.
MOST_SLICES_ON_A_GPU = 2048
LARGEST_CONTEXT_BYTES = 550 * MIB
# What a fraction is stated as a part of while no node reports a card. No card in use is smaller.
SMALLEST_CARD_SLICES = 15

# For judging a pod with no cluster at hand.
ANY_CARD = {GpuType("any", MOST_SLICES_ON_A_GPU): 1}

_POD_WIDE = {PREFIX + key for key in POD_WIDE_KEYS}


def admit(
    draft: MutablePod,
    cards: Mapping[GpuType, int],
    policy: PoolPolicy,
    taken_over: Collection[str] = (),
) -> bool:
    """Rewrites the draft, and returns whether it asks for a GPU. `cards` counts those of the cluster.
    `taken_over` has patterns for the names of the schedulers that ours replaces."""
    counts = to_slices(draft, cards)
    containers = {name: Container(count, kind=draft.kinds[name]) for name, count in counts.items()}
    demand = demand_of(
        Pod(draft.namespace, "", "", containers, draft.annotations, labels=draft.labels), cards
    )
    gang = parse_gang(draft.labels, draft.annotations)
    parse_progress(draft.annotations)
    parse_preemptible(draft.labels)

    if not demand.containers:
        for key in (key for key in draft.annotations if key.startswith(PREFIX) and key not in _POD_WIDE):
            raise InputError(
                f"{key} is set, but no container asks for a GPU: add {MEMORY_RESOURCE} to one's limits"
            )
        if not gang:
            return False
    for names, part in zip(demand.containers, demand.parts, strict=False):
        _check_size(draft, names[0], part, cards)
        for name in names:
            _check_elastic_memory(
                draft, name, counts[name] // part.gpus, part.gpus > 1 or bool(gang) or part.latency_sensitive
            )
    policy.pool_of(draft.namespace, draft.labels.get(POOL))

    draft.gated = bool(policy or gang)
    if demand.containers:
        draft.labels[GPU_POD] = "true"
    if not draft.node and any(fnmatchcase(draft.scheduler, pattern) for pattern in taken_over):
        if draft.scheduler not in (DEFAULT_SCHEDULER, SCHEDULER):
            draft.warnings.append(f"fairslice schedules GPU pods, in place of {quoted(draft.scheduler)}")
        draft.scheduler = SCHEDULER
    if not draft.node and draft.scheduler in (DEFAULT_SCHEDULER, SCHEDULER):
        draft.scheduler = SCHEDULER
    else:
        _check_bypass(draft, demand.parts, cards)
    return bool(demand.containers)


def to_slices(draft: MutablePod, cards: Mapping[GpuType, int]) -> dict[str, int]:
    """Rewrites each container's request, and returns its slices."""
    # Another webhook may yet put a container first, so the choice of container is written down.
    if (fraction := draft.annotations.pop(PREFIX + "fraction", None)) is not None:
        draft.set_default(draft.main_container, "fraction", fraction)
    _refuse_unknown_labels(draft)
    return {name: _slices(draft, name, cards) for name in draft.limits}


def admit_beneath_kai(draft: MutablePod) -> None:
    for limits in draft.limits.values():
        for key in limits.keys() & {RESOURCE, MEMORY_RESOURCE}:
            raise InputError(
                f"KAI places GPUs in this cluster: use its {kai.FRACTION} or {kai.MEMORY}, not {key}"
            )
    for name in draft.limits:
        parse_settings(draft.values(name), PREFIX)
        if (request := parse_memory(draft.values(name))).size_bytes or request.limit_bytes:
            raise InputError(
                f"KAI books the GPUs' memory in this cluster: remove {PREFIX}{RESIZE} and {PREFIX}{LIMIT}"
            )
    if draft.scheduler != DEFAULT_SCHEDULER:
        kai.add_ticket(draft)


def _refuse_unknown_labels(draft: MutablePod) -> None:
    labels = [key for key in draft.labels if key.startswith(PREFIX)]
    for key in {PREFIX + "gang-size", PREFIX + "time-share", PREFIX + "time-limit"}.intersection(labels):
        raise InputError(f"{key} is among the labels: move it to the annotations")
    refuse_unknown(labels, LABELS, "label")


def _slices(draft: MutablePod, name: str, cards: Mapping[GpuType, int]) -> int:
    """Turns a container's request into slices. Its ways of asking must agree: a pod can come here twice."""
    limits, place = draft.limits[name], parse_place(draft.values(name))
    ours = [key for key in limits if key.startswith(PREFIX)]
    for key in {PREFIX + "fraction", PREFIX + "time-share", PREFIX + "gpus"}.intersection(ours):
        raise InputError(f"{key} is among the limits of container {name}: move it to the pod's annotations")
    refuse_unknown(ours, (RESOURCE, MEMORY_RESOURCE), f"resource in container {name}")

    counts = {}
    if RESOURCE in limits:
        counts[RESOURCE] = _stated_slices(limits[RESOURCE])
    if MEMORY_RESOURCE in limits:
        counts[MEMORY_RESOURCE] = _stated_memory_slices(limits.pop(MEMORY_RESOURCE)) * (place.gpus or 1)
        sizes = [card.slices for card in cards if place.accepts(card.model)]
        if not place.gpus and counts[MEMORY_RESOURCE] > max(sizes, default=0):
            draft.set_default(name, "gpus", "1")  # or so many slices would be read as several whole GPUs
    if place.fraction:
        if not draft.exists and counts.get(RESOURCE) == _least_slices(place):
            del counts[RESOURCE]  # from a review that knew of no card
        counts[PREFIX + "fraction"] = _fraction_slices(draft, place, cards, counts.get(RESOURCE))
    if not counts:
        return 0
    if len(set(counts.values())) > 1:
        raise InputError(
            f"container {name} asks for memory by {' and '.join(counts)}, which differ: keep one"
        )
    if parse_quantity(limits.get(NVIDIA_GPU, 0)):
        raise InputError(f"container {name} asks for part of a GPU and also for {NVIDIA_GPU}: remove one")
    count = counts.popitem()[1]
    limits[RESOURCE] = str(count)
    return count


def _stated_slices(text: str) -> int:
    count = parse_quantity(text)
    if text.endswith(("i", "M", "G", "T")):
        raise InputError(
            f"{RESOURCE} is {quoted(text)}, but counts slices of 256Mi: write {MEMORY_RESOURCE}: {text}"
        )
    if count % 1 or count < 1:
        raise InputError(f"{RESOURCE} is {quoted(text)}: write a whole number of 256Mi slices, 1 or more")
    return int(count)


def _stated_memory_slices(text: str) -> int:
    size_bytes = parse_quantity(text)
    if size_bytes < MIB:  # almost always a forgotten unit
        raise InputError(
            f"{MEMORY_RESOURCE} is {quoted(text)}, less than 1Mi: give its unit, like 512Mi or 4Gi"
        )
    return slices_for(int(size_bytes))


def _fraction_slices(
    draft: MutablePod, place: PlaceRequest, cards: Mapping[GpuType, int], stated: int | None
) -> int:
    """A pod's limits are fixed before its card is known, so they state the least that it can get, and its
    plan tells the node the rest. Where a quota counts the limits, or an init container hands its slices on,
    they must be exact, so the fraction is of the commonest size."""
    assert place.fraction
    if draft.has_quota:
        draft.labels[EXACT] = "true"
    sizes = Counter[int]()
    for card, count in sorted(cards.items(), key=lambda entry: -entry[0].slices):
        if card.is_whole and place.accepts(card.model):
            sizes[card.slices] += count
    counts = {size: _part_of(size, place) * (place.gpus or 1) for size in sizes}
    if stated and (draft.exists or stated in counts.values()):
        return stated
    is_exact = EXACT in draft.labels or any(
        kind == "init" and draft.asks(name) for name, kind in draft.kinds.items()
    )
    if not sizes:
        if not is_exact:
            return _least_slices(place)
        raise InputError(
            "under a ResourceQuota, or beside an init container's request, a fraction is of a card that "
            f"the cluster has, and no node reports one that would do: ask for a size with {MEMORY_RESOURCE}"
        )
    usable = [size for size in sizes if counts[size]]
    size = sizes.most_common(1)[0][0] if is_exact else min(usable, default=max(sizes))
    card_size = format_bytes(size * SLICE_BYTES)
    if not counts[size]:
        raise InputError(
            f"a fraction of {float(place.fraction):g} is less than 256Mi of {card_size}: ask for more"
        )
    if is_exact and len(set(counts.values())) > 1:
        draft.warnings.append(f"the fraction is of a {card_size} card; {PREFIX}gpu-model can choose another")
    return counts[size]


def _part_of(card_slices: int, place: PlaceRequest) -> int:
    return Request(fraction_ppm=round((place.fraction or 0) * WHOLE_PPM)).slices_on(card_slices)


def _least_slices(place: PlaceRequest) -> int:
    return max(_part_of(SMALLEST_CARD_SLICES, place), 1) * (place.gpus or 1)


def _check_size(draft: MutablePod, name: str, part: Request, cards: Collection[GpuType]) -> None:
    size = format_bytes(part.slices * SLICE_BYTES)
    if part.slices > MOST_SLICES_ON_A_GPU:
        raise InputError(
            f"container {name} asks for {part.slices} slices, which is {size} of one GPU, and no GPU is that "
            f"large: check the unit, or set {PREFIX}gpus"
        )
    if part.fraction_ppm and not any(map(part.accepts, cards)):
        draft.warnings.append("no node reports a GPU that would do: the pod will wait for one")
        return
    if part.slices * SLICE_BYTES < LARGEST_CONTEXT_BYTES:
        draft.warnings.append(
            f"container {name} has {size} of GPU memory, and a CUDA context alone takes 100Mi to 550Mi: "
            "ask for 768Mi or more"
        )
    if not any(part.accepts(card) and card.slices >= part.slices for card in cards):
        draft.warnings.append(f"no node reports a GPU of that model with {size}: the pod will wait for one")


def _check_elastic_memory(draft: MutablePod, name: str, slices: int, cannot_sleep: bool) -> None:
    """The copy of a suspended container's GPU memory counts as its own host memory."""
    if not (limit_bytes := parse_memory(draft.values(name)).limit_bytes) or draft.kinds[name] == "init":
        return
    limit = f"{PREFIX}{LIMIT} of container {name} is {format_bytes(limit_bytes)}"
    if limit_bytes < slices * SLICE_BYTES:
        raise InputError(
            f"{limit}, less than the {format_bytes(slices * SLICE_BYTES)} that it asks for: raise it"
        )
    if cannot_sleep:
        raise InputError(
            f"{limit}, but a container that has several GPUs, is in a gang or is latency-sensitive is never "
            "suspended, and so cannot borrow: remove it"
        )
    if draft.host_memory_bytes.get(name, 0) <= limit_bytes:
        raise InputError(
            f"{limit}, and all that moves to the host when it is suspended: request more `memory` than "
            "that, with enough for the program too"
        )


def _check_bypass(draft: MutablePod, parts: Collection[Request], cards: Collection[GpuType]) -> None:
    """A pod may go round our scheduler only for what a node can give by itself."""
    way = "spec.nodeName" if draft.node else f"schedulerName {quoted(draft.scheduler)}"
    setting = "controller.config.takeOverSchedulers"
    cure = "use a nodeSelector" if draft.node else f"remove it, or have an administrator add it to {setting}"
    if draft.gated:
        raise InputError(f"{way} would go round pools and gangs: {cure}")
    for part in parts:
        sizes = (
            {card.slices for card in cards if part.accepts(card)} if part.fraction_ppm else part.card_slices
        )
        varies = part.fraction_ppm and {part.slices_on(size) for size in sizes} != {part.slices}
        if part.models or part.needs_nvlink or varies or (part.gpus > 1 and part.slices not in sizes):
            raise InputError(
                f"{way} goes round the scheduler that chooses GPUs by model, size and links: {cure}"
            )
