"""What the webhook makes of a pod that has ResourceClaims for our GPUs. It is judged as if it had limits."""

import json
from collections.abc import Collection, Mapping

from fairslice.core.dra import requests
from fairslice.core.errors import InputError, quoted
from fairslice.core.pool_specs.policy import PoolPolicy
from fairslice.core.requests.mutable_pod import MutablePod
from fairslice.core.requests.request import CLAIMS, CLAIMS_SCHEDULER, RESOURCE, SCHEDULER
from fairslice.core.requests.selectors import Json
from fairslice.core.scheduling import access
from fairslice.core.scheduling.admission import admit
from fairslice.core.scheduling.cache import SchedulerCache


def admit_claims(
    draft: MutablePod,
    containers: Collection[str],
    specs: Mapping[str, Json],
    cache: SchedulerCache,
    policy: PoolPolicy,
    taken_over: Collection[str],
) -> None:
    """After `requests.translate`, which has given these containers limits in place of their claims."""
    if draft.node:
        raise InputError("with spec.nodeName, nobody would allocate the pod's claim: use a nodeSelector")
    if draft.scheduler == CLAIMS_SCHEDULER:
        draft.scheduler = SCHEDULER
    admit(draft, cache.cards, policy, taken_over)
    if draft.scheduler != SCHEDULER:
        raise InputError(
            "fairslice's controller allocates this pod's claim, so remove schedulerName "
            f"{quoted(draft.scheduler)}"
        )
    access.restrict(draft, cache.injections)
    counts = {name: int(draft.limits[name].pop(RESOURCE)) for name in containers}
    for name in (name for name, limits in draft.limits.items() if RESOURCE in limits):
        raise InputError(f"the pod has a claim for a GPU, and container {name} asks for one too: use one way")
    draft.annotations[CLAIMS] = json.dumps(counts)
    # Only the scheduler can allocate other drivers' claims. It then allocates ours too, and we correct that.
    if all(requests.read_requests(name, spec) for name, spec in specs.items()):
        draft.scheduler = CLAIMS_SCHEDULER
