"""A pod's plan, as the allocations of ResourceClaims."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from fairslice.core.allocation.plans import Place, PodPlan
from fairslice.core.dra import claims
from fairslice.core.dra.devices import MEMORY, TIME, WHOLE_TIME, device_name, memory_text
from fairslice.core.dra.requests import read_requests
from fairslice.core.errors import InputError
from fairslice.core.requests.pods import Pod
from fairslice.core.requests.request import DRIVER, RESOURCE
from fairslice.core.requests.selectors import Json

_WHOLE_PPM = 1_000_000


class Booking(NamedTuple):
    request: str
    gpu: str
    slices: int
    time: int  # in thousandths


def bookings_of_claims(
    pod: Pod, plan: PodPlan, specs: Mapping[str, Json], sizes: Mapping[str, int]
) -> dict[str, list[Booking]]:
    """By the name of each of our claims among `specs`. `sizes` has the slices of the node's GPUs."""
    requests = {name: read_requests(name, spec) for name, spec in specs.items()}
    uses = {name: each.claims for name, each in pod.containers.items()}
    kinds = {name: each.kind for name, each in pod.containers.items()}
    places = {place.containers[0]: place for place in plan.places}
    found: dict[str, list[Booking]] = {name: [] for name in requests if requests[name]}
    for group in claims.group_requests(uses, kinds, requests):
        names = [name for name in group.requests for _ in range(requests[group.claim][name].gpus)]
        place = places.pop(group.containers[0], None)
        if not place or len(place.gpus) != len(names):
            raise InputError(
                f"claim {group.claim} is not what the pod was admitted with: create the pod again"
            )
        found[group.claim] += _bookings(place, names, sizes)
    if places:
        raise InputError("the pod's claims are not what it was admitted with: create the pod again")
    return found


def extended_claim(plan: PodPlan, sizes: Mapping[str, int]) -> tuple[Json, list[Json], list[Booking]]:
    """For a pod with limits: the spec of a claim that stands for them, which container gets which request,
    and the bookings. Of containers that take slices over from each other, the first books them for all."""
    requests, mappings, bookings = list[Json](), list[Json](), list[Booking]()
    for place in plan.places:
        for container in place.containers:
            name = f"request-{len(requests)}"
            own = list(_bookings(place, [name] * len(place.gpus), sizes))
            bookings += (
                own if container == place.containers[0] else [b._replace(slices=0, time=0) for b in own]
            )
            requests.append({"name": name, "exactly": {"deviceClassName": DRIVER, "count": len(own)}})
            mappings.append({"containerName": container, "resourceName": RESOURCE, "requestName": name})
    return {"devices": {"requests": requests}}, mappings, bookings


def _bookings(place: Place, requests: Sequence[str], sizes: Mapping[str, int]) -> Iterator[Booking]:
    for request, gpu in zip(requests, place.gpus, strict=True):
        slices = max(place.slices, sizes[gpu] * (place.fraction_ppm or 0) // _WHOLE_PPM)
        time_ppm = slices * _WHOLE_PPM // sizes[gpu] if place.time_ppm is None else place.time_ppm
        yield Booking(request, gpu, slices, time_ppm * WHOLE_TIME // _WHOLE_PPM)


def claim_status(
    spec: Json, bookings: Sequence[Booking], pod: Pod, node: str, new_id: Callable[[], object]
) -> Json:
    """As the scheduler would have written it."""
    results = [
        {
            "request": each.request,
            "driver": DRIVER,
            "pool": node,
            "device": device_name(each.gpu),
            "shareID": str(new_id()),
            "consumedCapacity": {MEMORY: memory_text(each.slices), TIME: str(each.time)},
        }
        for each in bookings
    ]
    config = [{"source": "FromClaim", **each} for each in spec["devices"].get("config", ())]
    term = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": [node]}]}
    return {
        "allocation": {
            "devices": {"results": results, "config": config},
            "nodeSelector": {"nodeSelectorTerms": [term]},
        },
        "reservedFor": [{"resource": "pods", "name": pod.name, "uid": pod.uid}],
    }
