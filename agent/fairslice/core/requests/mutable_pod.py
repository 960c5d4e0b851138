"""A pod that is being created: the parts of it that the webhook reads and rewrites."""

import json
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from fairslice.core.requests.pods import ContainerKind
from fairslice.core.requests.request import MEMORY_RESOURCE, PREFIX, RESOURCE, SCHEDULER, container_values

NVIDIA_GPU = "nvidia.com/gpu"
DEFAULT_SCHEDULER = "default-scheduler"
DEFAULT_CONTAINER = "kubectl.kubernetes.io/default-container"
# Other webhooks may put these first among a pod's containers.
_PROXIES = (
    *("istio-proxy", "linkerd-proxy", "envoy", "envoy-sidecar", "consul-dataplane", "kuma-sidecar"),
    *("daprd", "vault-agent", "cloud-sql-proxy", "gke-gcsfuse-sidecar"),
)


class ContainerAccess(NamedTuple):
    """What in a container's spec bears on the GPUs that it sees, and on the interposer."""

    visible_devices: str | None = None  # its own NVIDIA_VISIBLE_DEVICES, if it sets that
    has_env_from: bool = False  # from which that variable could come too
    mount_paths: tuple[str, ...] = ()


class PriorityClass(NamedTuple):
    name: str
    value: int
    preemption_policy: str = "Never"


@dataclass
class MutablePod:
    namespace: str
    annotations: dict[str, str]
    labels: dict[str, str]
    limits: dict[str, dict[str, str]]  # by container, in the kubelet's order
    kinds: dict[str, ContainerKind]
    scheduler: str = DEFAULT_SCHEDULER
    node: str = ""
    gated: bool = False
    warnings: list[str] = field(default_factory=list)
    access: dict[str, ContainerAccess] = field(default_factory=dict)
    host_memory_bytes: dict[str, int] = field(default_factory=dict)  # that each container requests
    has_quota: bool = False  # a ResourceQuota in its namespace counts slices
    has_user_namespace: bool = False
    exists: bool = False  # it is being updated, and its request was settled when it was made
    chosen: str = ""  # the container that an earlier review took for the main one
    priority_class: str = ""
    new_priority_class: PriorityClass | None = None
    node_selector: dict[str, str] = field(default_factory=dict)
    node_terms: list[Any] = field(default_factory=list)  # of its required node affinity

    @property
    def main_container(self) -> str:
        """The one that a request of the whole pod is for."""
        apps = [name for name, kind in self.kinds.items() if kind == "app"]
        own = [name for name in apps if name not in _PROXIES]
        preferred = self.chosen, self.annotations.get(DEFAULT_CONTAINER, ""), *own, *apps
        return next((name for name in preferred if name in apps), "")

    def values(self, container: str) -> dict[str, str]:
        return container_values(self.annotations, container, self.limits, container == self.main_container)

    def asks(self, container: str) -> bool:
        """Whether it asks for a GPU with our own keys."""
        limits = self.limits[container]
        return RESOURCE in limits or MEMORY_RESOURCE in limits or "fraction" in self.values(container)

    def set_default(self, container: str, key: str, value: str) -> None:
        """Gives one container a setting, unless it has that in our own spelling already."""
        if self.exists and self.values(container).get(key, value) != value:
            self.warnings.append(f"the {key} of container {container} stays as it was: create the pod again")
        if key not in self.values(container):
            entries = json.loads(self.annotations.get(PREFIX + "containers", "{}"))
            entries.setdefault(container, {})[key] = value
            self.annotations[PREFIX + "containers"] = json.dumps(entries)

    def adopt(self, *annotations: str) -> None:
        """Takes the pod from another system, and drops the annotations by which that would know it."""
        self.scheduler = DEFAULT_SCHEDULER if self.node else SCHEDULER
        for key in annotations:
            self.annotations.pop(key, None)
