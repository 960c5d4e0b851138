"""The PodGroups of KAI, Volcano and the coscheduling plugin. Each is a gang."""

from fairslice.core.ecosystem.related import Reference, count, join_gang
from fairslice.core.errors import InputError, quoted
from fairslice.core.requests.fields import Field
from fairslice.core.requests.mutable_pod import MutablePod
from fairslice.core.requests.request import GANG
from fairslice.core.requests.selectors import Json

_API_VERSIONS = {
    "kai": "scheduling.run.ai/v2alpha2",
    "volcano": "scheduling.volcano.sh/v1beta1",
    "coscheduling": "scheduling.x-k8s.io/v1alpha1",
}
_KEYS = {
    "kai": ("pod-group-name",),
    "volcano": ("scheduling.k8s.io/group-name", "scheduling.volcano.sh/group-name"),
    "coscheduling": ("scheduling.x-k8s.io/pod-group",),
}
_NOT_HONOURED = {
    "topologyConstraint": "its pods may go to any nodes, so give them a podAffinity",
    "networkTopology": "its pods may go to any nodes, so give them a podAffinity",
    "subGroups": "the gang starts with the sum of their minimums, whichever subgroups its pods are of",
    "subGroupPolicy": "the gang starts with minMember pods, whichever subgroups they are of",
    "minTaskMember": "the gang starts with minMember pods, whichever tasks they are of",
}


def named_by(draft: MutablePod, system: str) -> Reference | None:
    """None too for a pod that is in a gang already."""
    marks = draft.labels if system == "coscheduling" else draft.annotations
    name = next((marks[key] for key in _KEYS.get(system, ()) if marks.get(key)), None)
    return Reference(_API_VERSIONS[system], "PodGroup", name) if name and GANG not in draft.labels else None


def missing(reference: Reference) -> InputError:
    return InputError(
        f"the pod is of PodGroup {quoted(reference.name)} ({reference.api_version}), which is not there: "
        "create that before its pods"
    )


def join(draft: MutablePod, name: str, pod_group: Json) -> None:
    spec = Field(pod_group)["spec"]
    subgroups = spec["subGroups"].items("", 10_000)
    parents = [each["parent"].value for each in subgroups]
    in_leaves = sum(count(each["minMember"]) for each in subgroups if each["name"].value not in parents)
    join_gang(draft, name, max(count(spec["minMember"]), in_leaves))
    for key, effect in _NOT_HONOURED.items():
        if spec[key].value:
            draft.warnings.append(f"{key} of PodGroup {name} is not honoured: {effect}")
