"""Why a pod has no node."""

import re

from fairslice.core.ecosystem.translation import SETTING
from fairslice.core.explain.model import Cause, CauseName, PodState
from fairslice.core.placement.fit import Lack
from fairslice.core.pools.model import MAY_NOT_EVICT, NON_PREEMPTIBLE_PRIORITY, WaitReason
from fairslice.core.requests.mutable_pod import DEFAULT_SCHEDULER
from fairslice.core.requests.request import OUR_SCHEDULERS, POOL, PREEMPTIBLE, PREFIX
from fairslice.core.scheduling.objects import ADMITTED

_OPENINGS = "`fairslice queue` shows what could start now."
_SMALLER = "Wait, or ask for less memory or a smaller time-share: they must fit on one GPU."
_OTHER_CARDS = (
    "Waiting will not help, unless nodes are added. Ask for another gpu-model, less memory or fewer GPUs."
)
_NO_CLASS = (
    f"Wait, or create it again with no priorityClassName and no label {PREEMPTIBLE}: it then takes borrowed "
    "GPUs back."
)
_OTHER_NODES = "Change what it asks of a node, as that says: CPU, memory, volumes, selectors or tolerations."
# In the words of our extender, KAI or the stock scheduler. A taint such as nvidia.com/gpu is no lack of room.
_LACKS_GPU = re.compile(
    r"GPU|not offered by fairslice|allocate all claims|Insufficient (fairslice\.io|nvidia\.com)/"
)

_BY_REASON: dict[str, tuple[CauseName, str | None]] = {
    WaitReason.GUARANTEE.value: (
        "WaitingForPool",
        "Wait for the pool's other work to end, or make it preemptible: by a priority below "
        f"{NON_PREEMPTIBLE_PRIORITY}, by the label {PREEMPTIBLE}=true, or by having an administrator add "
        "its class to controller.config.pools.preemptibleClasses.",
    ),
    WaitReason.MAXIMUM.value: (
        "WaitingForPool",
        f"End other work of the pool, have its maximum raised, or ask for less. {_OPENINGS}",
    ),
    WaitReason.BEHIND.value: ("WaitingForPool", f"Wait for its turn, or ask for less. {_OPENINGS}"),
    WaitReason.GANG_INCOMPLETE.value: (
        "WaitingForGang",
        "Create the other members, or correct the gang-size.",
    ),
    WaitReason.GANG_MISMATCH.value: ("WaitingForGang", None),
    WaitReason.VICTIMS.value: ("WaitingForRoom", "Wait: it starts when they have left."),
    WaitReason.RESTING.value: ("WaitingForRoom", "Wait, or create it again, which has it tried at once."),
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
        if pod.untranslated and "Insufficient nvidia.com/" in obstacle:
            return _untranslated(pod, obstacle)
        # To the controller, a pod that no node would take also lacks room.
        is_past_pool = not admitted or admitted.holds or admitted.reason == WaitReason.ROOM.value
        if is_past_pool and not _LACKS_GPU.search(obstacle):
            return Cause(name="WaitingForNode", summary=obstacle, cure=_OTHER_NODES)
    if admitted and not admitted.holds and admitted.reason == WaitReason.ROOM.value:
        summary = f"{sentence(admitted.message)} {obstacle}".rstrip()
        return Cause(
            name="WaitingForRoom", summary=summary, cure=_cure_for_room(summary, f"{_SMALLER} {_OPENINGS}")
        )
    if admitted and not admitted.holds:
        name, cure = _BY_REASON.get(admitted.reason, ("WaitingForPool", None))
        return Cause(name=name, summary=sentence(admitted.message or admitted.reason), cure=cure)
    if others := [gate for gate in pod.gates if gate != POOL]:
        summary = f"It has scheduling gates that are not fairslice's: {', '.join(others)}."
        return Cause(name="WaitingForScheduler", summary=summary, cure="Whoever set them must remove them.")
    if obstacle:
        return Cause(
            name="WaitingForRoom",
            summary=obstacle,
            cure=_cure_for_room(obstacle, _SMALLER) if pod.gpu_containers else None,
        )
    if scheduled and not scheduled.holds and scheduled.reason == "SchedulerError":
        return Cause(name="WaitingForScheduler", summary=sentence(scheduled.message))
    if (
        pod.untranslated
        and not pod.gpu_containers
        and pod.scheduler not in (*OUR_SCHEDULERS, DEFAULT_SCHEDULER)
    ):
        return _untranslated(pod, f"It has had no answer from {pod.scheduler}.")
    who = "fairslice's controller" if pod.gates or pod.scheduler in OUR_SCHEDULERS else pod.scheduler
    return Cause(
        name="WaitingForScheduler",
        summary=f"It has had no answer yet from {who or 'its scheduler'}.",
        cure="If this lasts, ask an administrator whether that is running.",
    )


def _cure_for_room(obstacle: str, otherwise: str) -> str:
    if Lack.LINKS.value in obstacle and MAY_NOT_EVICT not in obstacle:
        return f"Wait, or remove {PREFIX}nvlink: it then gets the best-linked GPUs that are free."
    if Lack.CARDS.value in obstacle and "too little free" not in obstacle:
        return _OTHER_CARDS
    return _NO_CLASS if MAY_NOT_EVICT in obstacle else otherwise


def _untranslated(pod: PodState, obstacle: str) -> Cause:
    if pod.left_to_nvidia:
        summary = f"It was left to the nodes that still run NVIDIA's plugin. {obstacle}"
        cure = "Wait, or create it again: it goes to fairslice's nodes if they have room."
        return Cause(name="WaitingForRoom", summary=summary, cure=cure)
    return Cause(
        name="NotTranslated",
        summary=f"It is written for another system, and fairslice has not translated it. {obstacle}",
        cure=(
            f"If that system has gone, have an administrator add {pod.untranslated} to {SETTING}, and "
            "create it again. Or rewrite it with `fairslice convert`."
        ),
    )
