"""HAMi's requests, which are all in a container's limits but for the choice of model."""

from fairslice.core.errors import InputError, quoted
from fairslice.core.requests.mutable_pod import NVIDIA_GPU, MutablePod
from fairslice.core.requests.request import MAX_GPUS_PER_CONTAINER, MEMORY_RESOURCE
from fairslice.core.units import MIB, parse_quantity

_MEMORY_MIB, _MEMORY_PERCENT = "nvidia.com/gpumem", "nvidia.com/gpumem-percentage"
_CORES_PERCENT, _PRIORITY = "nvidia.com/gpucores", "nvidia.com/priority"
_USE, _AVOID = "nvidia.com/use-gputype", "nvidia.com/nouse-gputype"
_BY_UUID = ("nvidia.com/use-gpuuuid", "nvidia.com/nouse-gpuuuid")
_MOST_MIB = 1 << 20


def translate(draft: MutablePod) -> None:
    if not any(
        each.keys() & {_MEMORY_MIB, _MEMORY_PERCENT, _CORES_PERCENT} for each in draft.limits.values()
    ):
        return
    for key in draft.annotations.keys() & _BY_UUID:
        raise InputError(f"{key} cannot be honoured: choose by {_USE}, or by a nodeSelector")
    avoided = [f"!{name.strip()}" for name in draft.annotations.get(_AVOID, "").split(",") if name.strip()]
    models = ",".join(filter(None, [draft.annotations.get(_USE), *avoided]))
    for name, limits in draft.limits.items():
        if limits.keys() & {NVIDIA_GPU, _MEMORY_MIB, _MEMORY_PERCENT, _CORES_PERCENT}:
            _translate_container(draft, name, limits)
            if models:
                draft.set_default(name, "gpu-model", models)
    draft.adopt(_USE, _AVOID)


def _translate_container(draft: MutablePod, name: str, limits: dict[str, str]) -> None:
    def take(key: str, highest: int, unit: str) -> int:
        """HAMi reads 0 as no value."""
        text = limits.pop(key, "0")
        number = parse_quantity(text)
        if text.endswith("i") or number % 1 or not 0 <= number <= highest:
            raise InputError(f"{key} is {quoted(text)}: write a plain number of {unit}, at most {highest}")
        return int(number)

    gpus, cores_percent = (
        take(NVIDIA_GPU, MAX_GPUS_PER_CONTAINER, "GPUs"),
        take(_CORES_PERCENT, 100, "percent"),
    )
    memory_mib, memory_percent = take(_MEMORY_MIB, _MOST_MIB, "MiB"), take(_MEMORY_PERCENT, 100, "percent")
    if not (gpus or cores_percent or memory_mib or memory_percent):
        return
    if memory_mib:
        limits[MEMORY_RESOURCE] = str(memory_mib * MIB)
    else:
        draft.set_default(name, "fraction", f"{(memory_percent or 100) / 100:g}")
    if gpus > 1:
        draft.set_default(name, "gpus", str(gpus))
    if cores_percent:  # HAMi both books it and caps at it
        for key in ("time-share", "time-limit"):
            draft.set_default(name, key, f"{cores_percent / 100:g}")
    if limits.pop(_PRIORITY, None) is not None:
        draft.warnings.append(f"{_PRIORITY} is dropped: fairslice.io/latency-sensitive is the nearest to it")
