"""Where a request fits, and why not elsewhere. Only reservations decide; measured use plays no part."""

import enum
import functools
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fairslice.core.placement.cluster import NOWHERE, Cluster
from fairslice.core.placement.model import NEVER, WHOLE_MILLI, WHOLE_PPM, Bools, Floats, Ints, Request
from fairslice.core.reports.profiles import Profile


@dataclass(frozen=True)
class Candidates:
    """The nodes on which a request fits. Arrays about GPUs are indexed by position, then by candidate."""

    cluster: Cluster
    request: Request
    columns: Ints
    gpu_fits: Bools
    card_type: Ints
    room_milli: Ints
    room_after_milli: Ints  # if this GPU were chosen; 0 where the request does not fit
    profile: Profile | None = None  # what the pod is expected to do; only policies read it
    fellows: Ints | int = 0  # on each GPU: the pods from which this one should keep apart

    def time_share(self) -> Floats:
        """That the request would have on each GPU."""
        share: Floats = _time_ppm(self.cluster, self.request).take(self.card_type) / WHOLE_PPM
        return share


class Lack(enum.Enum):
    """The first thing that a node lacks. Up to CARDS, no pod that leaves can cure it."""

    NODE = "not yet been seen by fairslice"
    CARDS = "too few healthy GPUs of the right model and size"
    GPU_MEMORY = "too little free GPU memory"
    GPU_TIME = "too little free GPU time"
    LINKS = "too few free GPUs that NVLink joins"
    CPU = "too little free CPU"
    HOST_MEMORY = "too little free host memory"


class FitFailure(NamedTuple):
    """`slices` and `time_ppm` are the largest free piece: what is free on the best acceptable GPU.

    For a request of n GPUs it is the nth best. GPUs with enough memory come first, the most time first
    among them; the others follow, the most memory first.
    """

    lack: Lack
    slices: int
    time_ppm: int


def find_candidates(cluster: Cluster, request: Request, among: Ints | None = None) -> Candidates:
    """`among` limits the search to these columns, and sets the order of the result."""
    # A first filter on one number a node spares most of the work on a cluster that is nearly full.
    hopeful = (cluster.free_cpu_milli >= request.cpu_milli) & (
        cluster.free_host_memory_mib >= request.host_memory_mib
    )
    if request.gpus:
        hopeful &= cluster.largest_free_slices >= request.slices
    columns = hopeful.nonzero()[0] if among is None else among[hopeful[among]]

    card_type = cluster.card_type.take(columns, axis=1)
    slices_after = cluster.free_slices.take(columns, axis=1) - _slices(cluster, request, card_type)
    time_after_ppm = cluster.free_time_ppm.take(columns, axis=1) - _time_ppm(cluster, request).take(card_type)
    gpu_fits = np.minimum(slices_after, time_after_ppm) >= 0
    if request.needs_nvlink:
        gpu_fits &= in_own_group(gpu_fits, cluster.nvlink_group.take(columns, axis=1)) >= request.gpus

    card_slices = np.array([*(card.slices for card in cluster.card_types), 1.0]).take(card_type)
    room_after = np.minimum(
        slices_after * WHOLE_MILLI / card_slices, time_after_ppm / (WHOLE_PPM / WHOLE_MILLI)
    )
    room_after = room_after.astype(np.int64) * gpu_fits
    enough = gpu_fits.sum(axis=0) >= request.gpus
    if not enough.all():
        columns, gpu_fits = columns[enough], gpu_fits.compress(enough, axis=1)
        card_type, room_after = card_type.compress(enough, axis=1), room_after.compress(enough, axis=1)
    room = cluster.room_milli.take(columns, axis=1)
    return Candidates(cluster, request, columns, gpu_fits, card_type, room, room_after)


def in_own_group(which: Bools, groups: Ints) -> Ints:
    """For each GPU, how many of its group are among `which`. 0 if it has no group."""
    counts = np.zeros(groups.shape, np.int64)
    for group in range(groups.max(initial=-1) + 1):
        is_member = groups == group
        counts += is_member * (is_member & which).sum(axis=0)
    return counts


def find_fit_failures(cluster: Cluster, request: Request, columns: Ints) -> list[FitFailure | None]:
    """For each of these nodes, why the request does not fit, or None if it does."""
    card_type = cluster.card_type[:, columns]
    slices, time_ppm = cluster.free_slices[:, columns], cluster.free_time_ppm[:, columns]
    accepted = np.array([*map(request.accepts, cluster.card_types), False])[card_type]
    large_enough = np.array([*(card.slices >= request.slices for card in cluster.card_types), False])[
        card_type
    ]
    has_memory = accepted & (slices >= _slices(cluster, request, card_type))
    has_both = has_memory & (time_ppm >= _time_ppm(cluster, request)[card_type])
    lacking = {
        Lack.NODE: columns == NOWHERE,
        Lack.CARDS: (accepted & large_enough).sum(axis=0) < request.gpus,
        Lack.GPU_MEMORY: has_memory.sum(axis=0) < request.gpus,
        Lack.GPU_TIME: has_both.sum(axis=0) < request.gpus,
        Lack.LINKS: (in_own_group(has_both, cluster.nvlink_group[:, columns]).max(axis=0) < request.gpus)
        if request.needs_nvlink
        else np.zeros(len(columns), bool),
        Lack.CPU: cluster.free_cpu_milli[columns] < request.cpu_milli,
        Lack.HOST_MEMORY: cluster.free_host_memory_mib[columns] < request.host_memory_mib,
    }
    lacks = [*lacking, None]
    first = np.argmax([*lacking.values(), np.ones(len(columns), bool)], axis=0)

    merit = np.where(
        has_memory, slices.max(initial=0) + time_ppm.clip(0), np.where(accepted, slices.clip(0), -1)
    )
    nth = np.argsort(-merit, axis=0)[np.clip(request.gpus - 1, 0, len(merit) - 1)], np.arange(len(columns))
    exists = accepted.sum(axis=0) >= max(request.gpus, 1)
    pieces = ((free[nth].clip(0) * exists).tolist() for free in (slices, time_ppm))

    # Most nodes share a few refusals. An object for each would set off full garbage collections.
    @functools.cache
    def refusal(index: int, piece_slices: int, piece_ppm: int) -> FitFailure | None:
        lack = lacks[index]
        return FitFailure(lack, piece_slices, piece_ppm) if lack else None

    return list(map(refusal, first.tolist(), *pieces))


def _slices(cluster: Cluster, request: Request, card_type: Ints) -> Ints | int:
    """The slices needed on each of these GPUs."""
    if not request.fraction_ppm:
        return request.slices
    needs = [*(request.slices_on(card.slices) for card in cluster.card_types), request.slices]
    return np.array(needs).take(card_type)


def _time_ppm(cluster: Cluster, request: Request) -> Ints:
    """The time needed on each type of card: more than there is, if it will not do. Type -1 is no card."""
    needs = [
        request.time_ppm_on(card.slices) if request.accepts(card) else NEVER for card in cluster.card_types
    ]
    return np.array([*needs, NEVER])
