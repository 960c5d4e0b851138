"""The pods that HKube makes for an algorithm."""

from dataclasses import replace

from fairslice.core.ecosystem import kai, nvidia
from fairslice.core.requests.mutable_pod import NVIDIA_GPU, MutablePod
from fairslice.core.requests.request import LOWEST_LIMIT, parse_ratio

# HKube names no container, and its first one is not the one that uses the GPU.
CONTAINER = "algorunner"


def is_written_for(draft: MutablePod) -> bool:
    asks = NVIDIA_GPU in draft.annotations and CONTAINER in draft.limits and not draft.asks(CONTAINER)
    return asks or (CONTAINER in draft.limits and kai.is_written_for(draft))


def translate(draft: MutablePod) -> None:
    """Its `gpu` is always an annotation, and also a limit if it is whole. The annotation stays, because
    HKube counts a node's GPUs in use by it."""
    request = kai.parse(draft.annotations, list(draft.limits), CONTAINER)
    gpus, part = nvidia.requested(draft, CONTAINER).get(NVIDIA_GPU, 0), None
    if not (gpus or draft.asks(CONTAINER)) and draft.annotations.get(NVIDIA_GPU) != "0":
        part = parse_ratio(draft.annotations, "", NVIDIA_GPU, LOWEST_LIMIT)
    if request:
        if part and request.fraction:
            draft.warnings.append(f"the gpu of {part:g} is dropped: kaiObject.fraction takes its place")
        draft.limits[request.container].pop(NVIDIA_GPU, None)  # it counts the GPUs that are shared
        request = replace(request, fraction=request.fraction or part, devices=max(gpus, request.devices))
        kai.write(draft, request)
    elif part:
        draft.set_default(CONTAINER, "fraction", f"{part:g}")
    if kai.is_written_for(draft):
        draft.adopt(*kai.ANNOTATIONS)
