"""A Queue of KAI Scheduler."""

from fairslice.core.ecosystem.pool_drafts import PoolDraft, warn_of_the_rest
from fairslice.core.pool_specs.spec import pool_name
from fairslice.core.requests.fields import Field, number

_USUAL_PRIORITY = 100
_RUNTIMES = ("preemptMinRuntime", "reclaimMinRuntime")


def is_queue(root: Field) -> bool:
    """That version has no other kind, and a slip there must not cost a team its quota."""
    return root["apiVersion"].value == "scheduling.run.ai/v2"


def draft(root: Field) -> PoolDraft:
    if root["kind"].value != "Queue":
        root["kind"].refuse("write Queue")
    name = root["metadata"]["name"].read(pool_name, if_missing="give the queue a name")
    warn_of_the_rest(root, ("apiVersion", "kind", "metadata", "spec", "status"))
    for key in ("labels", "annotations"):
        section = root["metadata"][key]
        if any(not each.startswith("kubectl.kubernetes.io/") for each in section.entries()):
            section.warn("are not carried over: copy those that you need")

    spec = root["spec"]
    warn_of_the_rest(spec, ("displayName", "parentQueue", "resources", "priority", *_RUNTIMES))
    if spec["priority"].given and number(spec["priority"].value) != _USUAL_PRIORITY:
        spec["priority"].warn("is not carried over: pools borrow by weight alone")
    for key in _RUNTIMES:
        if spec[key].given:
            spec[key].warn("is not carried over: the controller's minimumRunSeconds holds for all pools")
    for kind, resource in spec["resources"].entries(("gpu", "cpu", "memory")).items():
        resource.entries(("quota", "overQuotaWeight", "limit"))
        if kind != "gpu" and any(number(resource[key].value) > 0 for key in ("quota", "limit")):
            resource.warn("is not carried over: pools count only GPUs, so use a ResourceQuota")

    gpu, parent = spec["resources"]["gpu"], spec["parentQueue"]
    return PoolDraft(
        root,
        name or "",
        *(gpu["quota"], gpu["overQuotaWeight"], gpu["limit"]),
        defaults=(0, 0, 0),
        parent=parent if parent.value else None,
        description=spec["displayName"].read(str),
    )
