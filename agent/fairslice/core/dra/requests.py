"""What a claim's spec asks for, in the terms in which the controller places pods."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from fairslice.core.dra import claims
from fairslice.core.dra.claims import RequestGroup
from fairslice.core.dra.devices import MEMORY, TIME, WHOLE_TIME
from fairslice.core.errors import InputError, quoted
from fairslice.core.requests.mutable_pod import MutablePod
from fairslice.core.requests.pods import ClaimUse
from fairslice.core.requests.request import (
    DRIVER,
    MEMORY_RESOURCE,
    PREFIX,
    RESOURCE,
    parse_settings,
    refuse_unknown,
)
from fairslice.core.requests.selectors import Json
from fairslice.core.units import parse_quantity

_CHANGEABLE = ("time-share", "latency-sensitive")
_MODEL_SELECTOR = re.compile(
    rf"""\s*device\.attributes\[(["']){re.escape(DRIVER)}\1\]\.model\s*==\s*(["'])([^"',|!]+)\2\s*"""
)


class DeviceRequest(NamedTuple):
    """For each of `gpus`."""

    gpus: int
    memory: str | None  # None: all of it
    time_share: float | None
    model: str | None


def read_requests(name: str, spec: Json) -> dict[str, DeviceRequest]:
    """By name; none if the claim is for other drivers. Refuses what the controller cannot allocate."""
    requests = spec.get("devices", {}).get("requests", ())
    choices = [each.get("firstAvailable") or [each.get("exactly", {})] for each in requests]
    classes = {choice.get("deviceClassName") for each in choices for choice in each}
    if DRIVER not in classes:
        return {}
    try:
        if len(classes) > 1:
            raise InputError("it also asks for other devices: put those in a claim of their own")
        return {each["name"]: _read_request(each) for each in requests}
    except InputError as error:
        raise InputError(f"claim {name}: {error}") from None


def _read_request(request: Json) -> DeviceRequest:
    if "exactly" not in request:
        raise InputError(
            f"firstAvailable is not supported: write one request, and list models in {PREFIX}gpu-model"
        )
    exactly = request["exactly"]
    if exactly.get("adminAccess") or exactly.get("allocationMode") == "All":
        raise InputError("adminAccess and allocationMode: All are not supported: write a count")
    amounts, models = exactly.get("capacity", {}).get("requests", {}), set[str]()
    refuse_unknown(amounts, (MEMORY, TIME), "capacity")
    for selector in (each.get("cel", {}).get("expression", "") for each in exactly.get("selectors", ())):
        if not (match := _MODEL_SELECTOR.fullmatch(selector)) or (models and match[3] not in models):
            raise InputError(
                f"the selector {quoted(selector)} is not supported, since fairslice's controller chooses the "
                f'GPU: write device.attributes["{DRIVER}"].model == "NAME", or use {PREFIX}gpu-model'
            )
        models.add(match[3])
    time_share = float(parse_quantity(amounts[TIME])) / WHOLE_TIME if TIME in amounts else None
    memory = str(int(parse_quantity(amounts[MEMORY]))) if MEMORY in amounts else None
    return DeviceRequest(exactly.get("count", 1), memory, time_share, next(iter(models), None))


def translate(
    draft: MutablePod, uses: Mapping[str, Sequence[ClaimUse]], specs: Mapping[str, Json]
) -> list[str]:
    """Writes the claims into the draft as limits and settings, and returns the containers that got them.

    `uses` is by container, and `specs` by the pod's name for each claim.
    """
    requests = {name: read_requests(name, spec) for name, spec in specs.items()}
    groups = claims.group_requests(uses, draft.kinds, requests)
    named = {(group.claim, name) for group in groups for name in group.requests}
    for claim, name in ((c, n) for c in requests for n in requests[c] if (c, n) not in named):
        raise InputError(
            f"no container names request {name} of claim {claim}: add it to one's resources.claims"
        )
    for name, limits in draft.limits.items() if groups else ():
        if limits.keys() & {RESOURCE, MEMORY_RESOURCE}:
            raise InputError(
                f"the pod has a claim for a GPU, and container {name} has limits too: use one way"
            )
    for group in groups:
        try:
            _translate_group(
                draft, group, requests[group.claim], specs[group.claim]["devices"], len(groups) == 1
            )
        except InputError as error:
            raise InputError(f"claim {group.claim}: {error}") from None
    return [group.containers[0] for group in groups]


def _translate_group(
    draft: MutablePod,
    group: RequestGroup,
    requests: Mapping[str, DeviceRequest],
    devices: Json,
    is_alone: bool,
) -> None:
    container, own = group.containers[0], [requests[name] for name in group.requests]
    if len({each[1:] for each in own}) > 1:
        raise InputError(f"the requests of container {container} differ: ask for the same on each GPU")
    request, gpus = own[0], sum(each.gpus for each in own)
    settings = claims.read_settings(devices.get("config", ()), group.requests)
    values = {
        "gpus": str(gpus),
        "fraction": None if request.memory else "1",
        "time-share": None if request.time_share is None else f"{request.time_share:g}",
        "gpu-model": request.model,
        "nvlink": "required" if _needs_nvlink(devices, group, list(requests)) else None,
        "latency-sensitive": settings.get("latency-sensitive"),
    }
    stated = draft.values(container)
    for key in (key for key in ("gpus", "fraction") if stated.get(key, values[key]) != values[key]):
        raise InputError(f"it says what container {container} gets: remove {PREFIX}{key}")
    for key, value in values.items():
        if value is not None and is_alone and key in _CHANGEABLE:  # where `kubectl annotate` can change it
            draft.annotations.setdefault(PREFIX + key, value)
        elif value is not None:
            draft.set_default(container, key, value)
    parse_settings(settings | draft.values(container), "")
    if request.memory:
        draft.limits[container][MEMORY_RESOURCE] = request.memory
    if draft.kinds[container] == "init":
        draft.kinds[container] = "sidecar"  # a claim lasts as long as its pod


def _needs_nvlink(devices: Json, group: RequestGroup, all_requests: Sequence[str]) -> bool:
    """A container's GPUs are always distinct. Nothing is promised of two containers' GPUs together."""
    is_needed = False
    for constraint in devices.get("constraints", ()):
        meant = set(constraint.get("requests") or all_requests)
        if meant.isdisjoint(group.requests):
            continue
        is_linked = constraint.get("matchAttribute") == f"{DRIVER}/nvlinkGroup"
        if not (
            meant <= set(group.requests)
            and (is_linked or constraint.get("distinctAttribute") == f"{DRIVER}/uuid")
        ):
            raise InputError(
                "the only constraints that fairslice's controller meets are among one container's requests: "
                f"distinctAttribute: {DRIVER}/uuid, and matchAttribute: {DRIVER}/nvlinkGroup"
            )
        is_needed |= is_linked
    return is_needed
