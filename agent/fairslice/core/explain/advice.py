"""A better request, from what a container was seen to use."""

import math
from datetime import datetime

from fairslice.core.dra.devices import MEMORY, TIME, WHOLE_TIME
from fairslice.core.explain.model import Suggestion
from fairslice.core.reports.pod_reports import ContainerReport, GpuUsage, Mode
from fairslice.core.requests.request import MEMORY_RESOURCE, PREFIX, RESOURCE
from fairslice.core.units import MIB, SLICE_BYTES, format_bytes, format_duration, slices_for

HEADROOM = 1.15
# A request is lowered only if this part of it, or less, would do,
WORTHWHILE = 0.75
# and only once its container has succeeded, or been watched for this long.
KNOWN_S = 60
SHARE_STEP = 0.05
# A container that has not failed this long after a refusal can do without what it was refused.
OUTLIVED_S = 3600
_OF_CLAIM = "capacity.requests."


def without_old_refusals(container: ContainerReport, now: datetime) -> ContainerReport:
    def recent(gpu: GpuUsage) -> GpuUsage:
        at = gpu.refusal.at if gpu.refusal else None
        # One with no time is from before the agent began to observe.
        age_s = (now - at).total_seconds() if at else container.observed_seconds
        return gpu if age_s < OUTLIVED_S else gpu.model_copy(update={"refusal": None})

    return container.model_copy(update={"gpus": tuple(map(recent, container.gpus))})


def share_for(demand: float) -> float:
    return max(1, math.ceil(demand * HEADROOM / SHARE_STEP)) * SHARE_STEP


def suggest(
    container: ContainerReport, mode: Mode, has_succeeded: bool, resize_command: str = ""
) -> Suggestion | None:
    """`resize_command` is how a resize of this container would begin, if it is running."""
    gpus = container.gpus
    if not any(gpu.peak_bytes or gpu.refusal for gpu in gpus) or any(gpu.unenforced_bytes for gpu in gpus):
        return None
    slices, card_slices = slices_for(gpus[0].quota_bytes), max(slices_for(gpus[0].card_bytes), 1)
    peak_bytes = max(gpu.peak_bytes for gpu in gpus)

    if refusals := [gpu.refusal for gpu in gpus if gpu.refusal]:
        needed_bytes = max(peak_bytes, *(each.used_bytes + each.size_bytes for each in refusals))
        wanted = max(slices_for(math.ceil(needed_bytes * HEADROOM)), slices + 1)
        basis = f"It needed at least {format_bytes(needed_bytes)}."
        if slices_for(needed_bytes) > card_slices:
            basis += f" That takes a larger card than this one, which has {format_bytes(gpus[0].card_bytes)}."
        else:
            wanted = min(wanted, card_slices)
        request = _memory(wanted, container, mode)
        can_resize = resize_command and container.resizable and wanted <= card_slices
        command = f"{resize_command} {format_bytes(wanted * SLICE_BYTES)}" if can_resize else None
        suggestion = Suggestion(container=container.name, request=request, basis=basis, command=command)
        return suggestion if wanted > slices else None

    if not (has_succeeded or container.observed_seconds >= KNOWN_S):
        return None
    demand = max(container.highest_demand, container.mean_busy)
    share = min(container.time_share, share_for(demand))
    if container.ceiling < 1:  # fewer multiprocessors would slow it, however seldom it works
        share = container.time_share
    wanted = min(slices, slices_for(math.ceil(peak_bytes * HEADROOM)))
    if mode in ("node", "kai") and not container.claim:  # there, no share exceeds the part of the memory
        wanted = max(wanted, math.ceil(round(share * card_slices, 3)))
    # In mode node, several GPUs can only be had whole.
    shrinks = wanted <= slices * WORTHWHILE and not (mode == "node" and len(gpus) > 1 and not container.claim)
    request = _memory(wanted, container, mode) if shrinks else {}
    # A share that is not stated falls with the memory.
    if share <= container.time_share * WORTHWHILE or (shrinks and share > wanted / card_slices):
        if container.claim:
            request[_OF_CLAIM + TIME] = str(round(share * WHOLE_TIME))
        else:
            request["--time-share" if mode == "standalone" else PREFIX + "time-share"] = f"{share:.3g}"
    basis = (
        f"In {format_duration(container.observed_seconds)} its peak was {format_bytes(peak_bytes)} of "
        f"{format_bytes(gpus[0].quota_bytes)}, and it had work for at most {demand:.0%} of the time."
    )
    return Suggestion(container=container.name, request=request, basis=basis) if request else None


def _memory(slices: int, container: ContainerReport, mode: Mode) -> dict[str, str]:
    """`slices` is for each GPU."""
    size = format_bytes(slices * SLICE_BYTES)
    if container.claim:
        return {_OF_CLAIM + MEMORY: size}
    return {
        "controller": {MEMORY_RESOURCE: size},
        "node": {RESOURCE: str(slices * len(container.gpus))},
        "kai": {"gpu-memory": str(slices * SLICE_BYTES // MIB)},
        "standalone": {"--memory": size},
    }[mode]
