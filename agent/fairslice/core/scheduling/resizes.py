"""The controller's side of a resize: growth is booked against the GPU and the pool, and evicts nobody."""

import contextlib
from collections.abc import Mapping, Sequence

from fairslice.core.allocation.granted import Granted
from fairslice.core.allocation.plans import Place
from fairslice.core.elastic.resizing import MPS_REFUSAL, OFF_REFUSAL
from fairslice.core.errors import InputError
from fairslice.core.placement.model import WHOLE_PPM
from fairslice.core.reports.node_reports import GpuReport, NodeReport
from fairslice.core.requests.memory import memory_request_of
from fairslice.core.requests.pods import Pod
from fairslice.core.units import slices_for

QUOTA_REFUSAL = "a ResourceQuota in its namespace counts slices, and would not see it: make a larger pod"
NO_ROOM = "its GPU has too little memory that is not reserved"


def first_slices(pod: Pod, place: Place, container: str) -> int:
    """What the container began with, on each of its GPUs."""
    return place.slices if len(place.containers) == 1 else pod.containers[container].slice_count


def wanted_slices(pod: Pod, container: str) -> int | None:
    """None if its annotations cannot be read, of which its node tells it."""
    with contextlib.suppress(InputError):
        return slices_for(memory_request_of(pod, container).size_bytes)
    return None


def with_growth(
    pod: Pod, places: Sequence[Place], granted: Granted, report: NodeReport | None
) -> Sequence[Place]:
    """Their shares of the time stay as they were."""
    if not granted.slices:
        return places
    grown, sizes = [], {gpu.uuid: gpu.slices for gpu in report.gpus} if report else {}
    for place in places:
        extra = sum(max(granted.slices.get(c, 0) - first_slices(pod, place, c), 0) for c in place.containers)
        smallest = min(filter(None, map(sizes.get, place.gpus)), default=0)
        time_ppm = (
            place.slices * WHOLE_PPM // smallest if place.time_ppm is None and smallest else place.time_ppm
        )
        grown.append(
            place.model_copy(update={"slices": place.slices + extra, "time_ppm": time_ppm})
            if extra
            else place
        )
    return grown


def reported_slices(report: NodeReport | None, uid: str, container: str) -> int:
    tenants = (tenant for gpu in report.gpus for tenant in gpu.tenants) if report else ()
    return min(
        (each.slices for each in tenants if (each.pod_uid, each.container) == (uid, container)), default=0
    )


def node_refusal(report: NodeReport | None, place: Place) -> str:
    if not (report and report.resizes):
        return OFF_REFUSAL
    return MPS_REFUSAL * any(gpu.sharing != "turns" for gpu in report.gpus if gpu.uuid in place.gpus)


def extra_slices(place: Place, more: int, gpu: GpuReport) -> int:
    """What so many more slices add to this GPU's bookings. A fraction may be larger there than its
    `slices`."""
    fraction = gpu.slices * (place.fraction_ppm or 0) // WHOLE_PPM
    return max(place.slices + more, fraction) - max(place.slices, fraction)


def fits(place: Place, more: int, gpus: Sequence[GpuReport], free_slices: Mapping[str, int]) -> bool:
    return len(gpus) == len(place.gpus) and all(
        extra_slices(place, more, g) <= free_slices.get(g.uuid, 0) for g in gpus
    )


def extra_gpus(place: Place, more: int, gpus: Sequence[GpuReport]) -> float:
    """What its pool pays for them. A pod pays for the larger of its parts of memory and of time."""
    time_part = (place.time_ppm or 0) / WHOLE_PPM

    def part(gpu: GpuReport, slices: int) -> float:
        return max(slices / gpu.slices, (place.fraction_ppm or 0) / WHOLE_PPM, time_part) * gpu.part

    return sum(part(gpu, place.slices + more) - part(gpu, place.slices) for gpu in gpus)
