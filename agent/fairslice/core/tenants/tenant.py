"""A tenant: one container's allocation. All its processes share one quota and one turn."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

from fairslice.core.devices.gpus import Gpu, Sharing, is_instance
from fairslice.core.shares import Share
from fairslice.core.tenants.elasticity import RIGID, Elasticity
from fairslice.core.tenants.grants import Grant, memory_part
from fairslice.core.tenants.mps_limits import ceiling_percent

Enforcement = Literal["enforce", "observe", "off"]


@dataclass(frozen=True)
class Owner:
    namespace: str
    pod: str
    container: str
    pod_uid: str | None = None  # the kubelet gives only names; this comes from the API server

    def __str__(self) -> str:
        return f"{self.namespace}/{self.pod}/{self.container}" if self.pod else self.container


@dataclass(frozen=True)
class Runner:
    """The process that `fairslice run` became. Its start time tells it from a later one with its PID."""

    pid: int
    start_ticks: int


@dataclass(frozen=True)
class ClaimPart:
    """The requests of a ResourceClaim that some containers of one pod name. They are one tenant."""

    claim_uid: str
    claim_name: str
    first_pod_uid: str  # for which it was prepared
    number: int  # among the claim's parts
    containers: tuple[str, ...]
    time_share: float | None = None  # what its allocation booked; None if it asked for no time
    settings: tuple[tuple[str, str], ...] = ()  # from its parameters, under the keys of annotations
    is_extended: bool = False  # the claim stands for its pod's limits


@dataclass(frozen=True)
class Tenant:
    """This is stored on disk: new fields need defaults, and old ones keep their meaning."""

    name: str  # random, because the same slices are given out again and again
    serial: int  # rises with each admission
    admitted_s: float  # Unix time, by a clock that does not jump
    slices: tuple[str, ...]  # the front end's own IDs: slices, or beneath KAI one ticket
    memory_part: float  # of its GPU's slices, as it was admitted; 1 for whole GPUs
    share: Share
    configured: bool = False  # `share` is what its owner asked for, and not a stand-in
    owner: Owner | None = None
    runner: Runner | None = None
    enforcement: Enforcement = "enforce"
    pool: str = "default"  # to which its use is booked; beneath KAI, its queue
    granted_bytes: tuple[Grant, ...] = ()  # beneath KAI, empty until its pod is known
    finished: bool = False  # an init container that has done its work
    sharing: Sharing = "turns"
    integrated: bool = False  # one of its GPUs takes its memory from the host
    # If its container was given its GPUs as /dev/nvidiaN: each N, in the order of `quota_bytes`.
    minors: tuple[int, ...] = ()
    workload: str = ""  # to which its use is booked, such as Deployment/web
    misnumbered: bool = False  # those files have come to mean other GPUs
    claim: ClaimPart | None = None  # if it came through DRA
    elasticity: Elasticity = RIGID

    @cached_property
    def slice_set(self) -> frozenset[str]:
        """`&` and `|` go by the hashes that sets keep, without a look at a full node's 18,000 IDs."""
        return frozenset(self.slices)

    @cached_property
    def quota_bytes(self) -> dict[str, int]:
        """Its guarantee by GPU, in the order that the interposer and the arbiter number them."""
        return {gpu: max(size, self.elasticity.resized_bytes) for gpu, size in sorted(self.granted_bytes)}

    def growth_bytes(self, gpu: str) -> int:
        """What a resize has added to its guarantee."""
        return self.quota_bytes[gpu] - dict(self.granted_bytes)[gpu] if self.elasticity.resized_bytes else 0

    def booked_part(self, gpu: str) -> float:
        """`memory_part`, with its growth."""
        return self.memory_part * self.quota_bytes[gpu] / (self.quota_bytes[gpu] - self.growth_bytes(gpu))

    def allowed_bytes(self, gpu: str) -> int:
        """Its guarantee, with any loan."""
        loan = self.elasticity.allowance_on(gpu)
        return max(self.quota_bytes[gpu], *((loan.size_bytes, loan.held_bytes) if loan else (0,)))

    def with_elasticity(self, **changes: Any) -> "Tenant":
        elasticity = replace(self.elasticity, **changes)
        return self if elasticity == self.elasticity else replace(self, elasticity=elasticity)

    def with_grants(self, grants: Sequence[Grant], cards: Mapping[str, Gpu], in_slices: bool) -> "Tenant":
        """Sets what it is admitted with. Its share of the time stays as it is."""
        return replace(
            self,
            granted_bytes=tuple(grants),
            memory_part=memory_part(grants, cards, in_slices),
            integrated=any(cards[gpu].integrated for gpu, _ in grants if gpu in cards),
        )

    def is_renumbered(self, cards: Mapping[str, Gpu]) -> bool:
        """Whether its container's device files would now lead to other GPUs."""
        given = zip(self.quota_bytes, self.minors, strict=False)
        return any(gpu in cards and cards[gpu].minor != minor for gpu, minor in given)

    @property
    def pod_uid(self) -> str | None:
        return self.owner.pod_uid if self.owner else None

    @property
    def containers(self) -> tuple[str, ...]:
        return self.claim.containers if self.claim else (self.owner.container,) if self.owner else ()

    @property
    def billed_workload(self) -> str:
        """A standalone agent's command goes by its own name."""
        return self.workload or (self.owner.container if self.owner and not self.owner.pod else "")

    @property
    def exempt(self) -> bool:
        """A tenant with whole GPUs and no limit has nothing to be held to, and NVML tells its use; but not
        that of a MIG instance. All the slices of an integrated GPU are only a part of what it could take."""
        whole = self.memory_part == 1 and not (self.integrated or any(map(is_instance, self.quota_bytes)))
        return self.configured and whole and self.share.limit == 1

    @property
    def mps_gpu(self) -> str | None:
        """The GPU whose daemon it is given. A process can have only one."""
        served = self.sharing != "turns" and len(self.quota_bytes) == 1
        return next(iter(self.quota_bytes)) if served else None

    @property
    def ceiling_percent(self) -> int:
        """Its part of the multiprocessors."""
        return ceiling_percent(self.share) if self.sharing == "mps" else 100

    @property
    def intercepted(self) -> bool:
        return not self.exempt and self.enforcement != "off"
