"""Between a pod's JSON and the draft that the webhook's rules rewrite."""

import copy
import posixpath

from fairslice.core.devices.injection import NO_DEVICES, VISIBLE_DEVICES
from fairslice.core.requests.mutable_pod import DEFAULT_SCHEDULER, ContainerAccess, MutablePod
from fairslice.core.requests.request import OUR_SCHEDULERS, POOL
from fairslice.core.scheduling.constraints import REQUIRED
from fairslice.core.units import parse_quantity
from fairslice.kube.api import Object
from fairslice.kube.pods import containers_of

_PRIORITY_KEYS = ("priorityClassName", "priority", "preemptionPolicy")


def read_draft(namespace: str, pod: Object) -> MutablePod:
    metadata, spec = pod["metadata"], pod["spec"]
    containers = [(each["name"], each, kind) for each, kind in containers_of(spec)]
    return MutablePod(
        namespace,
        dict(metadata.get("annotations", {})),
        dict(metadata.get("labels", {})),
        {name: _gpu_amounts(container) for name, container, _ in containers},
        {name: kind for name, _, kind in containers},
        spec.get("schedulerName", DEFAULT_SCHEDULER),
        spec.get("nodeName", ""),
        gated={"name": POOL} in spec.get("schedulingGates", []),
        access={name: _read_access(container) for name, container, _ in containers},
        host_memory_bytes={name: _host_memory_bytes(container) for name, container, _ in containers},
        has_user_namespace=spec.get("hostUsers") is False,
        priority_class=spec.get("priorityClassName", ""),
        node_selector=dict(spec.get("nodeSelector", {})),
        node_terms=copy.deepcopy(_required_affinity(spec).get("nodeSelectorTerms", [])),
    )


def _host_memory_bytes(container: Object) -> int:
    resources = container.get("resources") or {}
    amounts = (resources.get("limits") or {}) | (resources.get("requests") or {})
    return int(parse_quantity(amounts.get("memory", 0)))


def write_spec(draft: MutablePod, spec: Object) -> None:
    for container, _ in containers_of(spec):
        _write_amounts(container, draft.limits[container["name"]])
        if (value := draft.access[container["name"]].visible_devices) != _read_access(
            container
        ).visible_devices:
            _write_visible_devices(container, value)
    spec["schedulerName"] = draft.scheduler
    write_node_choice(draft, spec)
    if new := draft.new_priority_class:  # the API server checks that the three agree
        spec |= dict(zip(_PRIORITY_KEYS, new, strict=True))
    if draft.gated and {"name": POOL} not in spec.get("schedulingGates", []):
        spec.setdefault("schedulingGates", []).append({"name": POOL})


def write_node_choice(draft: MutablePod, spec: Object) -> None:
    """A draft's affinity only ever loses rules."""
    if draft.node_selector != spec.get("nodeSelector", {}):
        spec["nodeSelector"] = draft.node_selector
    if draft.node_terms:
        _required_affinity(spec)["nodeSelectorTerms"] = draft.node_terms
    elif _required_affinity(spec):
        del spec["affinity"]["nodeAffinity"][REQUIRED]


def _required_affinity(spec: Object) -> Object:
    required: Object = spec.get("affinity", {}).get("nodeAffinity", {}).get(REQUIRED, {})
    return required


def restore_spec(draft: MutablePod, spec: Object, stored: Object, tolerations: list[Object]) -> None:
    """Puts back what the webhook changed at the pod's creation, and a manifest that is applied again would
    undo. Any other change stays, for the API server to judge. `tolerations` are those that we add."""
    before = {each["name"]: each for each, _ in containers_of(stored)}
    for container, _ in containers_of(spec):
        if old := before.get(container["name"]):
            _write_amounts(container, draft.limits[container["name"]])
            if "env" in container and _other_variables(container) == _other_variables(old):
                container["env"] = old.get("env", [])
    if stored.get("schedulerName") in OUR_SCHEDULERS or draft.scheduler != spec.get("schedulerName"):
        spec["schedulerName"] = stored.get("schedulerName")
        spec |= {key: stored[key] for key in _PRIORITY_KEYS if key in stored}
    write_node_choice(draft, spec)
    own = spec.setdefault("tolerations", [])
    own += [each for each in tolerations if each in stored.get("tolerations", []) and each not in own]


def restrict_ephemeral_containers(spec: Object, stored: Object) -> None:
    """They can ask for no resource, so they get no GPU."""
    before = {each["name"] for each in stored.get("ephemeralContainers", [])}
    for container in spec.get("ephemeralContainers", []):
        if container["name"] not in before:
            _write_visible_devices(container, NO_DEVICES)


def _gpu_amounts(container: Object) -> dict[str, str]:
    resources = container.get("resources", {})
    amounts = {**resources.get("requests", {}), **resources.get("limits", {})}
    return {key: str(amount) for key, amount in amounts.items() if _is_gpu(key)}


def _write_amounts(container: Object, amounts: dict[str, str]) -> None:
    resources = container.setdefault("resources", {})
    for group in ("requests", "limits"):  # for an extended resource they must be equal
        resources[group] = {key: size for key, size in resources.get(group, {}).items() if not _is_gpu(key)}
        resources[group] |= amounts


def _is_gpu(resource: str) -> bool:
    return resource.startswith(("fairslice.io/", "nvidia.com/", "volcano.sh/"))


def _read_access(container: Object) -> ContainerAccess:
    entries = [each for each in container.get("env", []) if each["name"] == VISIBLE_DEVICES]
    return ContainerAccess(
        entries[-1].get("value", "") if entries else None,
        any(VISIBLE_DEVICES.startswith(each.get("prefix", "")) for each in container.get("envFrom", [])),
        tuple(
            posixpath.normpath("/" + each["mountPath"].lstrip("/"))
            for each in container.get("volumeMounts", [])
        ),
    )


def _other_variables(container: Object) -> list[Object]:
    return [each for each in container.get("env", []) if each["name"] != VISIBLE_DEVICES]


def _write_visible_devices(container: Object, value: str | None) -> None:
    entries = [] if value is None else [{"name": VISIBLE_DEVICES, "value": value}]
    container["env"] = _other_variables(container) + entries
