"""The queue, priority, preemptibility and gang of a pod, found where KAI finds them."""

from fairslice.core.ecosystem import kai, osmo, owner_gangs, pod_groups, priorities
from fairslice.core.ecosystem.related import Related, annotations_of, group_and_kind, join_gang, labels_of
from fairslice.core.errors import InputError, quoted
from fairslice.core.pool_specs.policy import PoolPolicy
from fairslice.core.requests.fields import Field
from fairslice.core.requests.mutable_pod import MutablePod
from fairslice.core.requests.request import GANG, POOL, PREEMPTIBLE

_PREEMPTIBILITY = "kai.scheduler/preemptibility"
_DEFAULT_CLASSES = {
    ("apps", "Deployment"): "inference",
    ("serving.knative.dev", "Service"): "inference",
    ("kubeflow.org", "Notebook"): "build",
}
_NOT_HONOURED = {
    "kai.scheduler/topology-required-placement": "give the pods a podAffinity",
    "kai.scheduler/topology-preferred-placement": "give the pods a podAffinity",
    "kai.scheduler/segment-size": "give the pods a podAffinity",
    "kai.scheduler/node-pool": "give the pods a nodeSelector",
}


def find_gang(draft: MutablePod, related: Related, by_default: bool) -> None:
    if reference := pod_groups.named_by(draft, "kai"):
        if related.pod_group:
            pod_groups.join(draft, reference.name, related.pod_group)
        elif not related.owners:  # for an owned pod KAI makes a PodGroup of its own
            raise pod_groups.missing(reference)
        else:
            draft.warnings.append(f"PodGroup {reference.name} is not honoured: it is not there")
    if by_default and GANG not in draft.labels and (gang := owner_gangs.find(related.owners, draft.labels)):
        join_gang(draft, *gang)


def find_pool(draft: MutablePod, related: Related, policy: PoolPolicy) -> None:
    labels = _labels(draft, related)
    if queue := _of_pod_group(related, "queue") or kai.queue(labels):
        draft.labels.setdefault(
            POOL, queue if queue in policy.pools else osmo.pool_of(queue, draft.namespace)
        )
    elif labels.get("project") in policy.pools:  # Run:ai's label, which many use for other things
        draft.labels.setdefault(POOL, labels["project"])


def find_priority(draft: MutablePod, related: Related, by_default: bool) -> None:
    labels, top = _labels(draft, related), related.owners[0] if related.owners else {}
    names = (
        _of_pod_group(related, "priorityClassName"),
        labels.get("ray.io/priority-class-name"),
        labels.get("priorityClassName"),
        draft.priority_class,
        # For a pod that OSMO makes again by itself.
        "osmo.priority" in labels and f"osmo-{labels['osmo.priority'].lower()}",
        # KAI's last default is `train`, which takes its queue's quota back. Here only work with no class
        # does.
        by_default and _DEFAULT_CLASSES.get(group_and_kind(top)),
    )
    priorities.take_first(draft, names, related)
    if stated := _of_pod_group(related, "preemptibility") or labels.get(_PREEMPTIBILITY):
        if stated not in ("preemptible", "non-preemptible"):
            raise InputError(f"{_PREEMPTIBILITY} is {quoted(stated)}: write preemptible or non-preemptible")
        draft.labels.setdefault(PREEMPTIBLE, str(stated == "preemptible").lower())


def warn_of_the_rest(draft: MutablePod, related: Related) -> None:
    keys = {*_labels(draft, related), *draft.annotations}.union(*map(annotations_of, related.owners))
    draft.warnings += [f"{key} is not honoured: {fix}" for key, fix in _NOT_HONOURED.items() if key in keys]
    draft.warnings += [
        f"the queue, priority and gang of {each.kind} {each.name} are not honoured: have an administrator "
        f"let fairslice's controller get that kind of {each.api_version}"
        for each in related.unread
    ]


def _labels(draft: MutablePod, related: Related) -> dict[str, str]:
    """An owner's outrank the pod's."""
    labels = dict(draft.labels)
    for owner in reversed(related.owners):
        labels |= labels_of(owner)
        if queue := kai.queue(labels_of(owner)):
            labels[kai.QUEUE] = queue
    return labels


def _of_pod_group(related: Related, key: str) -> str:
    return str(Field(related.pod_group)["spec"][key].value or "")
