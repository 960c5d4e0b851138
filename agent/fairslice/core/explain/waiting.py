"""Why a pod has no node."""

import re

from fairslice.core.explain.model import Cause, CauseName, PodState
from fairslice.core.pools.model import WaitReason
from fairslice.core.requests.request import POOL, SCHEDULER
from fairslice.core.scheduling.objects import ADMITTED

_SMALLER = "Wait, or ask for less memory or a smaller time-share: they must fit on one GPU."
# In the words of our extender, KAI or the stock scheduler. A taint such as nvidia.com/gpu is no lack of room.
_LACKS_GPU = re.compile(r"GPU|not offered by fairslice|Insufficient (fairslice\.io|nvidia\.com)/")

_BY_REASON: dict[str, tuple[CauseName, str | None]] = {
    WaitReason.GUARANTEE.value: (
        "WaitingForPool",
        "Lower its priority, or wait for the pool's other work to end.",
    ),
    WaitReason.MAXIMUM.value: ("WaitingForPool", "End other work of the pool, or have its maximum raised."),
    WaitReason.BEHIND.value: ("WaitingForPool", "Wait for its turn, or give it a higher priority."),
    WaitReason.GANG_INCOMPLETE.value: (
        "WaitingForGang",
        "Create the other members, or correct the gang-size.",
    ),
    WaitReason.GANG_MISMATCH.value: ("WaitingForGang", None),
    WaitReason.ROOM.value: ("WaitingForRoom", _SMALLER),
    WaitReason.VICTIMS.value: ("WaitingForRoom", None),
    WaitReason.RESTING.value: ("WaitingForRoom", None),
    "InvalidRequest": ("InvalidRequest", None),
}


def sentence(text: str) -> str:
    text = text.strip().rstrip(".")
    return f"{text[:1].upper()}{text[1:]}."


def why_waiting(pod: PodState) -> Cause:
    admitted, scheduled = pod.conditions.get(ADMITTED), pod.conditions.get("PodScheduled")
    obstacle = ""
    if scheduled and not scheduled.holds and scheduled.reason == "Unschedulable":
        # The stock scheduler goes on to say why its own preemption would not help.
        obstacle = sentence(scheduled.message.partition(" preemption: ")[0].partition(" no new claims")[0])
        # To the controller, a pod that no node would take also lacks room.
        is_past_pool = not admitted or admitted.holds or admitted.reason == WaitReason.ROOM.value
        if is_past_pool and not _LACKS_GPU.search(obstacle):
            return Cause(name="WaitingForNode", summary=obstacle)
    if admitted and not admitted.holds:
        name, cure = _BY_REASON.get(admitted.reason, ("WaitingForPool", None))
        return Cause(name=name, summary=sentence(admitted.message or admitted.reason), cure=cure)
    if others := [gate for gate in pod.gates if gate != POOL]:
        summary = f"It has scheduling gates that are not fairslice's: {', '.join(others)}."
        return Cause(name="WaitingForScheduler", summary=summary, cure="Whoever set them must remove them.")
    if obstacle:
        return Cause(name="WaitingForRoom", summary=obstacle, cure=_SMALLER if pod.gpu_containers else None)
    if scheduled and not scheduled.holds and scheduled.reason == "SchedulerError":
        return Cause(name="WaitingForScheduler", summary=sentence(scheduled.message))
    who = "fairslice's controller" if pod.gates or pod.scheduler == SCHEDULER else pod.scheduler
    return Cause(
        name="WaitingForScheduler",
        summary=f"It has had no answer yet from {who or 'its scheduler'}.",
        cure="If this lasts, ask an administrator whether that is running.",
    )
