"""KAI Scheduler's requests for part of a GPU, and the marks by which its pods show where it put them."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from fairslice.core.errors import InputError, quoted
from fairslice.core.requests.mutable_pod import MutablePod
from fairslice.core.requests.pods import Pod
from fairslice.core.requests.request import (
    LOWEST_LIMIT,
    MAX_GPUS_PER_CONTAINER,
    MEMORY_RESOURCE,
    TICKET,
    parse_count,
    parse_ratio,
    suggest,
)
from fairslice.core.units import MIB

FRACTION, MEMORY = "gpu-fraction", "gpu-memory"
DEVICES, CONTAINER = "gpu-fraction-num-devices", "gpu-fraction-container-name"
RESERVED_GPU = "run.ai/reserve_for_gpu_index"  # on a reservation pod; despite its name it holds a UUID
ANNOTATIONS = (FRACTION, MEMORY, DEVICES, CONTAINER, RESERVED_GPU)

SCHEDULER, QUEUE = "kai-scheduler", "kai.scheduler/queue"

_QUEUE_LABELS = (QUEUE, "runai/queue")  # the second before KAI 0.6, and still in HKube
_GROUP_LABEL = "runai-gpu-group"
_MOST_MIB = 1 << 20


@dataclass(frozen=True)
class KaiRequest:
    """KAI takes a fraction or a size. HKube's documentation gives both: the size, and a part of the time."""

    container: str
    fraction: float | None
    memory_bytes: int | None
    devices: int


def parse(annotations: Mapping[str, str], containers: Sequence[str], default: str) -> KaiRequest | None:
    fraction = parse_ratio(annotations, "", FRACTION, LOWEST_LIMIT)
    memory_mib = parse_count(annotations, "", MEMORY, _MOST_MIB)
    if fraction is None and memory_mib is None:
        return None
    container = annotations.get(CONTAINER, default)
    if container not in containers:
        raise InputError(f"{CONTAINER} is {quoted(container)}; {suggest(container, containers)}")
    devices = parse_count(annotations, "", DEVICES, MAX_GPUS_PER_CONTAINER) or 1
    return KaiRequest(container, fraction, memory_mib and memory_mib * MIB, devices)


def is_written_for(draft: MutablePod) -> bool:
    return draft.scheduler == SCHEDULER or FRACTION in draft.annotations or MEMORY in draft.annotations


def translate(draft: MutablePod) -> None:
    if request := parse(draft.annotations, list(draft.limits), draft.main_container):
        if request.fraction and request.memory_bytes:
            raise InputError(f"{FRACTION} and {MEMORY} both give the memory: remove one")
        write(draft, request)
    draft.adopt(*ANNOTATIONS)


def write(draft: MutablePod, request: KaiRequest) -> None:
    name = request.container
    if request.memory_bytes:
        draft.limits[name][MEMORY_RESOURCE] = f"{request.memory_bytes // MIB}Mi"
    if request.fraction:
        draft.set_default(name, "time-share" if request.memory_bytes else "fraction", f"{request.fraction:g}")
    if request.devices > 1:
        draft.set_default(name, "gpus", str(request.devices))


def add_ticket(draft: MutablePod) -> None:
    """Beneath KAI: has the interposer brought into the container to which KAI will give the GPU."""
    if not (request := parse(draft.annotations, list(draft.limits), draft.main_container)):
        return
    draft.limits[request.container][TICKET] = "1"
    # KAI takes whichever container is first when it binds the pod, and by then that may be a proxy.
    draft.annotations[CONTAINER] = request.container


def queue(labels: Mapping[str, str]) -> str | None:
    return next((labels[key] for key in _QUEUE_LABELS if key in labels), None)


def reserved_gpus(pod: Pod, neighbours: Collection[Pod], reservation_namespace: str) -> set[str]:
    """The GPUs that KAI holds for a pod. Its ConfigMap names them too, but its owner can edit that."""
    groups = {value for key, value in pod.labels.items() if key.partition("/")[0] == _GROUP_LABEL}
    return {
        other.annotations[RESERVED_GPU]
        for other in neighbours
        if other.namespace == reservation_namespace
        and other.labels.get(_GROUP_LABEL) in groups
        and RESERVED_GPU in other.annotations
        and not other.ended
    }
