"""Turns a pod that was written for another system into one that was written for fairslice."""

import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Literal, get_args

from fairslice.core.ecosystem import hami, hkube_pods, kai, kai_workloads, nvidia, pod_groups, volcano
from fairslice.core.ecosystem.related import Reference, Related
from fairslice.core.placement.model import GpuType
from fairslice.core.pool_specs.policy import PoolPolicy
from fairslice.core.requests.mutable_pod import DEFAULT_SCHEDULER, MutablePod
from fairslice.core.requests.request import GANG

System = Literal["nvidia", "kai", "hkube", "hami", "volcano", "coscheduling"]
SYSTEMS: tuple[System, ...] = get_args(System)
SETTING = "controller.config.translate"
# A warning goes to whoever creates the pod, which is mostly a controller. So the pod keeps them for
# `explain`.
WARNINGS = "translation.fairslice.io/warnings"


@dataclass(frozen=True)
class Destination:
    """What is known of the cluster to which pods move."""

    systems: Collection[str] = SYSTEMS
    cards: Collection[GpuType] = ()
    policy: PoolPolicy = field(default_factory=PoolPolicy)
    placement_policy: str = "pack"
    node_labels: Collection[str] | None = None  # the keys on fairslice's nodes; None if it has no nodes


def system_of(draft: MutablePod, systems: Collection[str]) -> str | None:
    """The first of these that the pod was written for. HAMi takes plain requests too."""
    is_plain = any(nvidia.requested(draft, name) for name in draft.limits)
    is_for = {
        "hkube": hkube_pods.is_written_for(draft),
        "kai": kai.is_written_for(draft),
        "volcano": draft.scheduler == volcano.SCHEDULER,
        "coscheduling": bool(pod_groups.named_by(draft, "coscheduling")),
        "hami": hami.is_written_for(draft),
    }
    if found := next((name for name, holds in is_for.items() if holds and name in systems), None):
        return found
    # Half a translation would lose what the pod asks of its own system.
    is_plain &= not (is_for["kai"] or is_for["volcano"] or is_for["hami"])
    return "nvidia" if is_plain and ("nvidia" in systems or "hami" in systems) else None


def needs_related(draft: MutablePod, system: str | None) -> bool:
    return system in ("kai", "volcano", "coscheduling") or (system == "hkube" and kai.is_written_for(draft))


def pod_group_of(draft: MutablePod, system: str) -> Reference | None:
    return pod_groups.named_by(draft, "kai" if system == "hkube" else system)


def translate(draft: MutablePod, target: Destination, related: Related) -> None:
    system, warned = system_of(draft, target.systems), len(draft.warnings)
    has_work_to_read, names_kai = needs_related(draft, system), draft.scheduler == kai.SCHEDULER
    if system:
        _translate_request(draft, system, target)
    if system and has_work_to_read and not draft.exists:
        if system in ("kai", "hkube"):
            _read_as_kai(draft, target, related, names_kai)
        else:
            _read_pod_group(draft, system, related)
    if has_work_to_read and not _is_pool_work(draft):
        draft.scheduler = DEFAULT_SCHEDULER
    for other in ("volcano", "coscheduling") if any(map(draft.asks, draft.limits)) else ():
        if other not in target.systems and (group := pod_groups.named_by(draft, other)):
            draft.warnings.append(
                f"PodGroup {group.name} is not honoured: have an administrator add {other} to {SETTING}"
            )
    draft.warnings[warned:] = dict.fromkeys(draft.warnings[warned:])
    if draft.warnings[warned:] and not draft.exists:
        draft.annotations[WARNINGS] = json.dumps(draft.warnings[warned:])


def stored_warnings(annotations: Mapping[str, str]) -> list[str]:
    try:
        return [str(each) for each in json.loads(annotations.get(WARNINGS, "[]"))]
    except (ValueError, TypeError, RecursionError):
        return []


def _translate_request(draft: MutablePod, system: str, target: Destination) -> None:
    is_hamis = "hami" in target.systems and hami.is_written_for(draft)
    if system == "hkube":
        hkube_pods.translate(draft)
    elif system == "kai":
        kai.translate(draft)
    elif system in ("volcano", "coscheduling"):
        volcano.refuse_shared_gpus(draft)
        draft.adopt()
    if is_hamis:
        hami.translate(draft, target.cards, target.placement_policy)
    nvidia.translate(draft, target.cards, target.node_labels)


def _read_as_kai(draft: MutablePod, target: Destination, related: Related, names_kai: bool) -> None:
    """KAI's defaults are only for pods that would have gone to it."""
    kai_workloads.find_gang(draft, related, by_default=names_kai)
    kai_workloads.warn_of_the_rest(draft, related)
    if not _is_pool_work(draft):
        draft.warnings.append(
            "it has no GPU in its limits, so the default scheduler takes it, and no queue counts it"
        )
        return
    kai_workloads.find_pool(draft, related, target.policy)
    kai_workloads.find_priority(draft, related, by_default=names_kai)


def _read_pod_group(draft: MutablePod, system: str, related: Related) -> None:
    if reference := pod_groups.named_by(draft, system):
        if not related.pod_group:
            raise pod_groups.missing(reference)
        pod_groups.join(draft, reference.name, related.pod_group)
    if system == "volcano":
        volcano.warn_of_the_rest(draft, related)
        if _is_pool_work(draft):
            volcano.find_pool_and_priority(draft, related)


def _is_pool_work(draft: MutablePod) -> bool:
    return GANG in draft.labels or any(map(draft.asks, draft.limits))
