"""Rewrites the pods and pod templates in a manifest with fairslice's own keys."""

import copy
import json
from collections.abc import Iterator, Sequence
from typing import Any

from fairslice.core.ecosystem import nvidia, translation
from fairslice.core.ecosystem.related import Reference, Related, group_and_kind
from fairslice.core.ecosystem.translation import Destination
from fairslice.core.errors import InputError
from fairslice.core.pool_specs.policy import PoolPolicy
from fairslice.core.requests.fields import Field
from fairslice.core.requests.mutable_pod import DEFAULT_SCHEDULER, MutablePod
from fairslice.core.requests.request import PREFIX, SCHEDULER
from fairslice.core.requests.selectors import Json
from fairslice.core.scheduling.admission import ANY_CARD, admit
from fairslice.kube.api import Object
from fairslice.kube.pod_drafts import read_draft, write_node_choice
from fairslice.kube.pods import containers_of

# A Notebook's template has no metadata, and a Volcano Job's gang and queue reach its pods in a PodGroup.
_LEFT_TO_THE_WEBHOOK = {("kubeflow.org", "Notebook"), ("batch.volcano.sh", "Job")}
_UNNAMED = "user-container"  # as Knative will name it


def find(root: Field, owners: Sequence[Json] = ()) -> Iterator[tuple[Field, Sequence[Json]]]:
    """Each template, in any kind of object, with the owners that its pods will have."""
    value = root.value
    if isinstance(value, list):
        for place, each in enumerate(value):
            yield from find(Field(each, (*root.path, place), root.mistakes, root.warnings), owners)
    elif not isinstance(value, dict) or not (owners or root["kind"].given):
        return
    elif isinstance(root["spec"]["containers"].value, list):
        yield root, owners
    else:
        if not owners:
            owners = [value]
        elif "headGroupSpec" in value and len(root.path) > 1:  # a RayJob makes a RayCluster of this
            cluster = {"apiVersion": "ray.io/v1", "kind": "RayCluster", "spec": value}
            owners = [*owners, cluster | {"metadata": owners[0].get("metadata")}]
        for key in (key for key in value if key != "status"):
            yield from find(root[key], owners)


def convert(template: Field, owners: Sequence[Json], others: Sequence[Field]) -> None:
    """Changes it in place. `others` are the objects beside it, among which its PodGroup may be."""
    assert isinstance(template.value, dict)
    if owners and group_and_kind(owners[0]) in _LEFT_TO_THE_WEBHOOK:
        return
    namespace = str(Field(owners[0] if owners else template.value)["metadata"]["namespace"].value or "")
    try:
        before = read_draft(namespace, _as_stored(template.value))
        draft = copy.deepcopy(before)
        if not (system := translation.system_of(draft, translation.SYSTEMS)):
            return
        group = _pod_group(translation.pod_group_of(draft, system), namespace, others)
        translation.translate(draft, Destination(), Related(owners, group))
        draft.annotations.pop(translation.WARNINGS, None)
        _simplify(draft, before)
        admit(copy.deepcopy(draft), ANY_CARD, PoolPolicy(), taken_over=("*",))
        _write(before, draft, template.value)
    except InputError as error:
        template.refuse(str(error))
    except (AttributeError, LookupError, TypeError):
        template.refuse("Kubernetes would not take this pod: check it with kubectl apply --dry-run=server")
    else:
        for warning in draft.warnings:
            template.warn(warning)


def warn_of_what_is_left(root: Field) -> None:
    """Of GPUs that are asked for outside any template that was converted, or counted by a quota."""
    if isinstance(root.value, list):
        for each in root.items("", len(root.value)) if None not in root.value else ():
            warn_of_what_is_left(each)
    for key, each in root.entries().items() if isinstance(root.value, dict) else ():
        if root.path[-1:] == ("limits",) and nvidia.is_resource(key) and str(each.value) != "0":
            each.warn(f"is left as it is, so its pods need {translation.SETTING}")
        elif root.path[-1:] == ("hard",) and key == nvidia.QUOTA_KEY:
            each.warn(nvidia.QUOTA_LAPSES)
        elif key != "status":
            warn_of_what_is_left(each)


def _as_stored(template: Object) -> Object:
    """As a review would show it."""

    def present(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: present(each) for key, each in value.items() if each is not None}
        return [present(each) for each in value] if isinstance(value, list) else value

    pod: Object = present(template)
    for container, _ in containers_of(pod["spec"]):
        container.setdefault("name", _UNNAMED)
    metadata = pod.setdefault("metadata", {})
    for key in ("labels", "annotations"):
        metadata[key] = {name: str(value) for name, value in metadata.get(key, {}).items()}
    return pod


def _pod_group(reference: Reference | None, namespace: str, others: Sequence[Field]) -> Json | None:
    for each in others if reference else ():
        found = each["apiVersion"].value, each["kind"].value, str(each["metadata"]["name"].value)
        if found == reference and (each["metadata"]["namespace"].value or "") == namespace:
            assert isinstance(each.value, dict)
            return each.value
    return None


def _simplify(draft: MutablePod, before: MutablePod) -> None:
    """Where only the main container asks for a GPU, its settings read better as the pod's."""
    key, main = PREFIX + "containers", draft.main_container
    if (
        key in draft.annotations
        and key not in before.annotations
        and list(filter(draft.asks, draft.limits)) == [main]
    ):
        entries = json.loads(draft.annotations.pop(key))
        draft.annotations |= {PREFIX + name: value for name, value in entries[main].items()}


def _write(before: MutablePod, draft: MutablePod, template: Object) -> None:
    _change(template, ("metadata", "labels"), before.labels, draft.labels)
    _change(template, ("metadata", "annotations"), before.annotations, draft.annotations)
    spec = template["spec"]
    for container, _ in containers_of(spec):
        old, new = (each.limits[container.get("name", _UNNAMED)] for each in (before, draft))
        _change(container, ("resources", "limits"), old, new)
        _change(container, ("resources", "requests"), old, {key: old[key] for key in old if key in new})
    if draft.scheduler != before.scheduler and draft.scheduler in (SCHEDULER, DEFAULT_SCHEDULER):
        spec.pop("schedulerName", None)  # the webhook writes ours
    if (before.node_selector, before.node_terms) != (draft.node_selector, draft.node_terms):
        write_node_choice(draft, spec)
    if draft.new_priority_class:
        spec["priorityClassName"] = draft.new_priority_class.name
        for key in ("priority", "preemptionPolicy"):
            spec.pop(key, None)


def _change(owner: Object, path: tuple[str, ...], old: dict[str, str], new: dict[str, str]) -> None:
    """Touches only the entries that differ, and leaves no map that it has emptied."""
    if old == new:
        return
    entries = dict(owner.get(path[0]) or {})
    if path[1:]:
        _change(entries, path[1:], old, new)
    else:
        entries = {key: value for key, value in entries.items() if key in new or key not in old}
        entries |= {key: value for key, value in new.items() if old.get(key) != value}
    if entries:
        owner[path[0]] = entries
    else:
        owner.pop(path[0], None)
