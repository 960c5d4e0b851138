"""Pods, nodes and disruption budgets, as the controller knows them."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from fairslice.core.requests.pods import Pod, peak
from fairslice.core.requests.request import API, GANG, POOL, PREFIX
from fairslice.core.requests.selectors import Json

ADMITTED = PREFIX + "Admitted"  # the type of the condition that says why a pod waits
IDLE = PREFIX + "Idle"  # and of the one that warns it of an eviction
STAND_IN = PREFIX + "stand-in-for"  # a label, with the UID of a pod that waits
INSTANCE = PREFIX + "openstack-instance"  # on a Node: the ID that its agent found on the config drive
# A taint that only the controller sees, on a DRA node whose kubelet still counts slices and has none to give.
CHANGING_API = {"key": PREFIX + "changing-api", "effect": "NoSchedule"}


@dataclass(frozen=True)
class PodInfo:
    """A pod, with what matters for where and when it runs."""

    pod: Pod
    node: str = ""
    ours: bool = True  # it names our scheduler
    cpu_milli: int = 0
    host_memory_mib: int = 0
    priority: int = 0
    priority_class: str = ""
    never_evicts: bool = False
    created_s: float = 0
    bound_s: float | None = None
    leaving_since_s: float | None = None
    grace_s: int = 30
    succeeded: bool = False
    unschedulable: bool = False
    has_claims: bool = False  # of persistent volumes
    gates: tuple[str, ...] = ()
    constraints: str = ""  # JSON for `constraints.allows`; as text it is a key for what that answers
    told: tuple[str, str] | None = None  # the reason and message of its ADMITTED condition
    idle_warned_s: float | None = None  # since when its IDLE condition has held
    owner: str = ""  # the UID of its controller, such as a ReplicaSet
    owner_kind: str = ""
    is_counted_by_job: bool = False
    has_other_rules: bool = False  # on where it can run, which only the scheduler can judge
    scheduler: str = ""
    other_devices: tuple[str, ...] = ()  # the extended resources, other than GPUs, that it waits for
    nvidia_gpus: int = 0  # that it asks of NVIDIA's plugin

    @property
    def uid(self) -> str:
        return self.pod.uid

    @property
    def family(self) -> str:
        return self.pod.family

    @property
    def needs_a_pass(self) -> bool:
        """Even while there is no Pool. Nothing else lifts the gate of a pod that has since left its gang."""
        return self.ours and (POOL in self.gates or bool(self.pod.labels.get(GANG)))

    @property
    def is_pool_work(self) -> bool:
        return self.uses_gpu or self.needs_a_pass

    @property
    def uses_gpu(self) -> bool:
        return any(container.slice_count for container in self.pod.containers.values())

    @property
    def may_use_gpu(self) -> bool:
        """Only its node can tell whether a claim that we did not allocate is for one of our GPUs."""
        return any(each.slice_count or each.claims for each in self.pod.containers.values())

    @property
    def stated_slices(self) -> int:
        return peak((each.slice_count, each.kind) for each in self.pod.containers.values())

    def __str__(self) -> str:
        return f"{self.pod.namespace}/{self.pod.name}"


@dataclass(frozen=True)
class NodeInfo:
    """A Node. Its GPUs are in its GPUNode."""

    name: str
    cpu_milli: int
    host_memory_mib: int
    slices: int  # that its kubelet has on offer
    labels: Mapping[str, str] = field(default_factory=dict)
    taints: tuple[Json, ...] = ()
    provider_id: str = ""
    announced_instance: str = ""
    devices: Mapping[str, int] = field(default_factory=dict)  # what other plugins offer, by resource

    @property
    def uses_dra(self) -> bool:
        return self.labels.get(API) == "dra"


@dataclass(frozen=True)
class Budget:
    namespace: str
    name: str
    selector: Json | None  # None selects nothing
    disruptions_allowed: int
