"""What the agent needs to know of a pod."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Container:
    slice_count: int = 0
    runtime_id: str | None = None


@dataclass(frozen=True)
class Pod:
    namespace: str
    name: str
    uid: str
    containers: Mapping[str, Container]
    annotations: Mapping[str, str] = field(default_factory=dict)
    started_s: float | None = None  # when the kubelet took it, in Unix time
    ended: bool = False
