"""What would become of a cluster's pods if they were made again under fairslice."""

from collections import Counter
from collections.abc import Sequence
from typing import Literal

from fairslice.core.ecosystem import nvidia, translation
from fairslice.core.ecosystem.related import Related
from fairslice.core.ecosystem.translation import Destination
from fairslice.core.errors import InputError
from fairslice.core.messages import Message
from fairslice.core.pool_specs.stored import read_stored
from fairslice.core.requests.mutable_pod import NVIDIA_GPU
from fairslice.core.scheduling.admission import ANY_CARD, admit
from fairslice.core.scheduling.cache import type_of
from fairslice.kube.api import NAMESPACES, POOLS, Api, ApiError, Object
from fairslice.kube.objects import read_gpu_node, read_labels
from fairslice.kube.own_node import GPU_NODES
from fairslice.kube.pod_drafts import read_draft
from fairslice.kube.pods import read_family
from fairslice.kube.related import RelatedObjects

Verdict = Literal["unchanged", "changed", "refused"]
_REPLICA = "it has a replica of a shared GPU now, and would get a whole one: ask for the part that it needs"


class Outcome(Message):
    namespace: str
    workload: str
    system: str  # for `translate`
    verdict: Verdict
    reasons: tuple[str, ...] = ()
    pods: int = 1


async def preview(api: Api, namespaces: Sequence[str], taken_over: Sequence[str]) -> list[Outcome]:
    """With no namespaces, of all. It uses Pools and GPUNodes if the cluster has them already."""
    reports = filter(None, (read_gpu_node(each)[1] for each in await _listed(api, GPU_NODES)))
    cards = Counter(type_of(gpu) for each in reports for gpu in each.gpus)
    labels = dict(map(read_labels, await _listed(api, "/api/v1/nodes")))
    keys = {key for each in labels.values() for key in each}
    policy, _ = read_stored(await _listed(api, POOLS))
    if policy.has_selectors:
        policy = policy.among(dict(map(read_labels, await _listed(api, NAMESPACES))))
    target = Destination(cards=cards, policy=policy, node_labels=keys or None)
    quotas = await _listed(api, "/api/v1/resourcequotas")
    limited = {
        each["metadata"]["namespace"] for each in quotas if nvidia.QUOTA_KEY in each["spec"].get("hard", {})
    }
    related, outcomes = RelatedObjects(api), Counter[Outcome]()
    for path in [f"/api/v1/namespaces/{each}/pods" for each in namespaces] or ["/api/v1/pods"]:
        pods = [
            each
            async for page in api.pages(path, fieldSelector="status.phase!=Succeeded,status.phase!=Failed")
            for each in page["items"]
            if translation.system_of(read_draft("", each), target.systems)
        ]
        for pod in pods:
            is_shared = labels.get(pod["spec"].get("nodeName"), {}).get(
                "nvidia.com/gpu.replicas", "1"
            ) not in ("0", "1")
            outcomes[await _outcome(pod, target, related, taken_over, is_shared, limited)] += 1
    found = [each.model_copy(update={"pods": count}) for each, count in outcomes.items()]
    return sorted(found, key=lambda each: (each.namespace, each.workload))


async def _outcome(
    pod: Object,
    target: Destination,
    objects: RelatedObjects,
    taken_over: Sequence[str],
    is_shared: bool,
    limited: set[str],
) -> Outcome:
    draft = read_draft(pod["metadata"]["namespace"], pod)
    draft.node, system, related = "", translation.system_of(draft, target.systems), Related()
    assert system
    if translation.needs_related(draft, system):
        related = await objects.of(draft.namespace, pod, translation.pod_group_of(draft, system))
    if is_shared and system != "hami" and any(NVIDIA_GPU in each for each in draft.limits.values()):
        draft.warnings.append(_REPLICA)
    if draft.namespace in limited and not target.policy:
        draft.warnings.append(f"the namespace's quota on {nvidia.QUOTA_KEY} {nvidia.QUOTA_LAPSES}")
    try:
        translation.translate(draft, target, related)
        reasons = tuple(draft.warnings)
        verdict: Verdict = "changed" if reasons else "unchanged"
        admit(draft, Counter(target.cards) or ANY_CARD, target.policy, taken_over)
    except InputError as error:
        verdict, reasons = "refused", (str(error),)
    family = read_family(pod["metadata"])
    return Outcome(
        namespace=draft.namespace, workload=family, system=system, verdict=verdict, reasons=reasons
    )


async def _listed(api: Api, path: str) -> list[Object]:
    try:
        return await api.items(path)
    except ApiError as error:
        if error.status != 404:
            raise
        return []
