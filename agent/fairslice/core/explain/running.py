"""What a container's figures say of its memory, its cards and its time."""

from collections.abc import Iterator
from datetime import datetime

from fairslice.core.explain import elastic
from fairslice.core.explain.model import Cause, CauseName
from fairslice.core.reports.pod_reports import ContainerReport, ElasticMemory, GpuUsage, Pace
from fairslice.core.tenants.violations import SLACK_BYTES
from fairslice.core.units import format_bytes, format_duration

# A smaller part of the time spent waiting is no hindrance.
HINDERED = 0.1
# How far below its due a container may be in one window, since turns are coarse.
TOLERANCE = 0.1
# With work for less of the time than this, its speed is mostly decided elsewhere.
SUPPLIED = 0.5

_Finding = tuple[CauseName, str, str | None]

_SLOWDOWNS = {
    "thermal": "it is too hot",
    "power_brake": "its power supply has applied the brake",
    "hardware": "its hardware has cut the clocks by half or more",
    "power_cap": "it is at its power cap, which is usual under load",
}


def causes(container: ContainerReport, is_running: bool, now: datetime) -> Iterator[Cause]:
    findings = [each for gpu in container.gpus for each in _of_gpu(gpu, container.memory, is_running, now)]
    if is_running and container.memory:
        findings += elastic.findings(container.memory)
    if is_running and container.enforcement != "enforce":
        summary = f"The node's agent has `enforcement: {container.enforcement}`, so no quota or share holds."
        findings.append(("NotEnforced", summary, "Only an administrator can change that."))
    is_measured = container.enforcement != "off" and not any(gpu.unenforced_bytes for gpu in container.gpus)
    if is_running and container.arbiter_down:
        summary = "The node's arbiter is down, so GPU time is neither shared out nor measured."
        findings.append(("NotEnforced", summary, "If this lasts, tell an administrator."))
    elif is_running and is_measured and container.recent:
        findings += _of_time(container, container.recent, now)
    for name, summary, cure in findings:
        yield Cause(name=name, container=container.name, summary=summary, cure=cure)


def _of_gpu(
    gpu: GpuUsage, memory: ElasticMemory | None, is_running: bool, now: datetime
) -> Iterator[_Finding]:
    card, quota = f"GPU {gpu.index}", format_bytes(gpu.quota_bytes)
    lent_bytes = memory.borrowed_bytes + memory.suspended_bytes if memory else 0
    if refusal := gpu.refusal:
        when = f", {format_duration((now - refusal.at).total_seconds())} ago" if refusal.at else ""
        past = f"Its peak was {format_bytes(gpu.peak_bytes)}, of which CUDA contexts took "
        past = past + format_bytes(gpu.context_bytes) if gpu.peak_bytes else "Not even a CUDA context fitted"
        yield (
            "OutOfMemory",
            f"It was refused {format_bytes(refusal.size_bytes)} of {card} while it used "
            f"{format_bytes(refusal.used_bytes)} of its quota of {quota}{when}. {past}. Refusals in all: "
            f"{refusal.count}.",
            "Use less, or ask for more. A program that frees its cache and tries again comes to no harm.",
        )
    if gpu.unenforced_bytes and gpu.quota_bytes:
        yield (
            "NotEnforced",
            f"Processes that no quota or turn holds use {format_bytes(gpu.unenforced_bytes)} of {card}, and "
            "their GPU time is not measured.",
            "They are static or musl programs, or bypass /etc/ld.so.preload: use a build for glibc.",
        )
    elif gpu.unenforced_bytes:
        yield (
            "NotEnforced",
            f"It uses {format_bytes(gpu.unenforced_bytes)} of {card} without having asked for any.",
            "Ask for GPU memory in its limits, and drop its privilege or NVIDIA_VISIBLE_DEVICES.",
        )
    elif (
        is_running
        and gpu.used_bytes - lent_bytes > gpu.quota_bytes + SLACK_BYTES
        and gpu.quota_bytes < gpu.card_bytes
    ):
        yield (
            "NotEnforced",
            f"It holds {format_bytes(gpu.used_bytes)} of {card}, over its quota of {quota}: modules, stacks "
            "and the like cannot be refused.",
            "Ask for more memory.",
        )
    if gpu.problem:
        yield "FaultyCard", f"{card} is unhealthy: {gpu.problem}.", "Delete the pod to move it to another."
    if is_running and gpu.slowdowns:
        why = "; ".join(_SLOWDOWNS.get(each, each) for each in gpu.slowdowns)
        cure = None if gpu.slowdowns == ("power_cap",) else "Tell an administrator: no request can mend it."
        yield "SlowedCard", f"{card} is slowed down for all who use it: {why}.", cure


def _of_time(container: ContainerReport, pace: Pace, now: datetime) -> list[_Finding]:
    found: list[_Finding] = []
    contended = pace.waiting - pace.throttled
    if pace.throttled >= HINDERED:
        summary = (
            f"Its own time-limit of {container.time_limit:.0%} held it back for {pace.throttled:.0%} of the "
            f"time. It received {pace.busy:.0%}."
        )
        found.append(
            ("AtOwnLimit", summary, "Raise or remove the time-limit. A running pod follows at once.")
        )
    elif container.ceiling < 1 and pace.busy >= 0.9 * min(container.ceiling, container.time_limit):
        summary = (
            f"Its GPU is shared in space, where it cannot borrow. It keeps its {container.ceiling:.0%} of "
            "the multiprocessors as busy as it may."
        )
        found.append(("AtOwnLimit", summary, "Make the pod anew with a larger time-share, or time-limit."))
    outcome = (
        f"It received {pace.busy:.0%} of the time, where its share of {container.time_share:.0%} and its "
        f"part of the spare time came to {pace.entitled:.0%}."
    )
    if slow := 1 - pace.waiting < (1 - TOLERANCE) * container.time_share:
        outcome = (
            f"It ran at {1 - pace.waiting:.0%} of its own speed, where its share promises "
            f"{container.time_share:.0%}. Its work took {pace.busy:.0%} of the time."
        )
    if slow or pace.busy < pace.entitled - TOLERANCE:
        cure = (
            "A long kernel cannot be cut short, and is evened out afterwards. A job on several GPUs leaves "
            "some idle while it waits for the others, so they need room to spare. If this lasts, tell an "
            "administrator."
        )
        found.append(("BelowShare", outcome, cure))
    # At its limit it would have had no more of an empty GPU.
    elif contended >= HINDERED and not (found and pace.busy >= 0.9 * container.time_limit):
        count = max(gpu.busy_neighbours for gpu in container.gpus)
        others = f"{count} other containers" if count > 1 else "another container"
        summary = f"It waited for {others} for {contended:.0%} of the time. {outcome}"
        found.append(("FairContention", summary, "For more, ask for a larger time-share."))
    slowdown = (container.profile and container.profile.side_by_side_slowdown) or 1
    if slowdown >= 1 + HINDERED and not (found or container.idle_since):
        summary = f"Kernels that run beside its own make its work take {slowdown:g} times as long. {outcome}"
        found.append(("FairContention", summary, "For more, ask for a larger time-share."))
    if container.idle_since:
        idle = format_duration((now - container.idle_since).total_seconds())
        summary = (
            f"It has given the GPU no work for {idle}. Its time is lent out, but its guaranteed memory is "
            "not."
        )
        if container.memory and container.memory.suspended_bytes:
            summary = f"It has given the GPU no work for {idle}."
        found.append(("NotSubmitting", summary, "Look at what the program waits for, or end it."))
    elif not (found and container.ceiling < 1) and pace.demand < SUPPLIED * container.ceiling:
        summary = f"It had work for the GPU for only {pace.demand / container.ceiling:.0%} of the time."
        found.append(("NotSubmitting", summary, "Look at what else it waits for: data, CPU or requests."))
    summary = f"It received {pace.busy:.0%} of the GPU's time, and hardly waited."
    if pace.side_by_side:
        summary += (
            f" It ran beside others for {pace.side_by_side:.0%} of the time, which is divided among them."
        )
    return found or [("Unhindered", summary, None)]
