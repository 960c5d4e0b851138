"""A pod that is being created: the parts of it that the webhook reads and rewrites."""

import json
from dataclasses import dataclass, field

from fairslice.core.requests.pods import ContainerKind
from fairslice.core.requests.request import PREFIX, SCHEDULER, container_values

NVIDIA_GPU = "nvidia.com/gpu"
DEFAULT_SCHEDULER = "default-scheduler"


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

    @property
    def first_container(self) -> str:
        return next((name for name, kind in self.kinds.items() if kind == "app"), "")

    def values(self, container: str) -> dict[str, str]:
        return container_values(self.annotations, container, self.limits, container == self.first_container)

    def set_default(self, container: str, key: str, value: str) -> None:
        """Gives one container a setting, unless it has that in our own spelling already."""
        if key not in self.values(container):
            entries = json.loads(self.annotations.get(PREFIX + "containers", "{}"))
            entries.setdefault(container, {})[key] = value
            self.annotations[PREFIX + "containers"] = json.dumps(entries)

    def adopt(self, *annotations: str) -> None:
        """Takes the pod from another system, and drops the annotations by which that would know it."""
        self.scheduler = DEFAULT_SCHEDULER if self.node else SCHEDULER
        for key in annotations:
            self.annotations.pop(key, None)
