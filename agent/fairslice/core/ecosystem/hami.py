"""HAMi's requests: amounts in a container's limits, and choices in the pod's annotations."""

from collections.abc import Collection

from fairslice.core.ecosystem import nvidia
from fairslice.core.errors import InputError, quoted
from fairslice.core.placement.model import GpuType
from fairslice.core.requests.mutable_pod import NVIDIA_GPU, MutablePod
from fairslice.core.requests.request import MAX_GPUS_PER_CONTAINER, MEMORY_RESOURCE, PREFIX, PlaceRequest
from fairslice.core.units import MIB, parse_quantity, slices_for

SCHEDULER = "hami-scheduler"
_MEMORY_MIB, _MEMORY_PERCENT = "nvidia.com/gpumem", "nvidia.com/gpumem-percentage"
_CORES_PERCENT, _PRIORITY = "nvidia.com/gpucores", "nvidia.com/priority"
RESOURCES = (_MEMORY_MIB, _MEMORY_PERCENT, _CORES_PERCENT, _PRIORITY)
_USE, _AVOID, _MODE = "nvidia.com/use-gputype", "nvidia.com/nouse-gputype", "nvidia.com/vgpu-mode"
_BY_UUID = ("nvidia.com/use-gpuuuid", "nvidia.com/nouse-gpuuuid")
_POLICIES = ("hami.io/node-scheduler-policy", "hami.io/gpu-scheduler-policy")
_NOT_HONOURED = ("nvidia.com/numa-bind", "hami.io/device-scoring-weights")
_ANNOTATIONS = (_USE, _AVOID, _MODE, *_BY_UUID, *_POLICIES, *_NOT_HONOURED)
_MOST_MIB = 1 << 20


def is_written_for(draft: MutablePod) -> bool:
    keys = {key for limits in draft.limits.values() for key in limits}
    has_marks = draft.scheduler == SCHEDULER or not draft.annotations.keys().isdisjoint(_ANNOTATIONS)
    return not keys.isdisjoint(RESOURCES) or (NVIDIA_GPU in keys and has_marks)


def translate(draft: MutablePod, cards: Collection[GpuType], placement_policy: str) -> None:
    for key in draft.annotations.keys() & _BY_UUID:
        raise InputError(f"{key} cannot be honoured: choose by {_USE}, or by a nodeSelector")
    for name, limits in draft.limits.items():
        if limits.keys() & {NVIDIA_GPU, *RESOURCES}:
            _translate_container(draft, name, cards)
    for key in _POLICIES:
        if (asked := draft.annotations.get(key)) and asked.replace("binpack", "pack") != placement_policy:
            draft.warnings.append(
                f"{key} {quoted(asked)} is not honoured: all pods are placed by controller.config.policy, "
                f"which is {placement_policy}"
            )
    draft.warnings += [f"{key} is not honoured" for key in _NOT_HONOURED if key in draft.annotations]
    draft.adopt(*_ANNOTATIONS)


def _translate_container(draft: MutablePod, name: str, cards: Collection[GpuType]) -> None:
    limits = draft.limits[name]

    def take(key: str, highest: int, unit: str) -> int:
        """HAMi reads 0 as no value."""
        text = limits.pop(key, "0")
        number = parse_quantity(text)
        if text.endswith("i") or number % 1 or not 0 <= number <= highest:
            raise InputError(f"{key} is {quoted(text)}: write a plain number of {unit}, at most {highest}")
        return int(number)

    gpus = take(NVIDIA_GPU, MAX_GPUS_PER_CONTAINER, "GPUs")
    cores_percent = take(_CORES_PERCENT, 100, "percent")
    memory_mib, memory_percent = take(_MEMORY_MIB, _MOST_MIB, "MiB"), take(_MEMORY_PERCENT, 100, "percent")
    if limits.pop(_PRIORITY, None) is not None:
        draft.warnings.append(f"{_PRIORITY} is dropped: {PREFIX}latency-sensitive is the nearest to it")
    if not (gpus or cores_percent or memory_mib or memory_percent):
        return
    if memory_mib:
        limits[MEMORY_RESOURCE] = f"{memory_mib}Mi"
    else:
        draft.set_default(name, "fraction", f"{(memory_percent or 100) / 100:g}")
    nvidia.set_gpus(draft, name, gpus or 1)
    if cores_percent:  # HAMi both books it and caps at it
        for key in ("time-share", "time-limit"):
            draft.set_default(name, key, f"{cores_percent / 100:g}")
    if models := _models(draft, name, slices_for(memory_mib * MIB) if gpus <= 1 else 0, cards):
        draft.set_default(name, "gpu-model", ",".join(models))


def _models(draft: MutablePod, name: str, slices: int, cards: Collection[GpuType]) -> list[str]:
    """`slices` is 0 unless it asks for a size on one GPU, which is all that a MIG instance can give."""

    def names(key: str) -> list[str]:
        return [each.strip() for each in draft.annotations.get(key, "").split(",") if each.strip()]

    wanted, avoided = names(_USE), [f"!{each}" for each in names(_AVOID)]
    mode = draft.annotations.get(_MODE, "hami-core")
    instances = PlaceRequest(models=(*([f"{each} MIG" for each in wanted] or ["MIG"]), *avoided))
    if mode == "mig" and any(0 < slices <= card.slices and instances.accepts(card.model) for card in cards):
        return list(instances.models)
    if mode != "hami-core":
        why = {
            "mig": "no MIG instance is known that would do, and fairslice makes none",
            "mps": "an administrator chooses MPS for each GPU",
        }.get(mode, "there is no such mode")
        draft.warnings.append(f"{_MODE} {quoted(mode)} is not honoured for container {name}: {why}")
    return wanted + avoided
