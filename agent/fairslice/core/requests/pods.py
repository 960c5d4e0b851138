"""What the agent and the controller both need to know of a pod."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

ContainerKind = Literal["init", "sidecar", "app"]

# A CronJob names its Jobs by the minute since 1970. A date such as 20300131 is too small to be one.
_SCHEDULED = re.compile(r"(.+)-(?:29|[3-9][0-9])[0-9]{6}")


def family_name(kind: str, name: str, labels: Mapping[str, str]) -> str:
    """From a pod's owner. The owner's own owner shows in its name, so no other object need be read."""
    if kind == "ReplicaSet" and name.endswith(suffix := f"-{labels.get('pod-template-hash')}"):
        return f"Deployment/{name.removesuffix(suffix)}"
    if kind == "Job" and (scheduled := _SCHEDULED.fullmatch(name)):
        return f"CronJob/{scheduled[1]}"
    return f"{kind}/{name}"


def peak(amounts: Iterable[tuple[int, ContainerKind]]) -> int:
    """The most that a pod's containers, given in order, need at once. An init container's ends with it."""
    lasting = highest = 0
    for amount, kind in amounts:
        highest = max(highest, lasting + amount)
        lasting += amount * (kind != "init")
    return highest


class ClaimUse(NamedTuple):
    """A container's mention of a ResourceClaim, of any driver."""

    claim: str
    request: str = ""  # empty for all its requests


@dataclass(frozen=True)
class Container:
    slice_count: int = 0  # or, beneath KAI, of tickets
    runtime_id: str | None = None
    kind: ContainerKind = "app"
    finished: bool = False  # an init container that has succeeded
    claims: tuple[ClaimUse, ...] = ()  # those that exist by now, under their own names
    is_claimed: bool = False  # `slice_count` is from a ResourceClaim, and not from its limits


@dataclass(frozen=True)
class Pod:
    namespace: str
    name: str
    uid: str
    containers: Mapping[str, Container]  # in the order in which the kubelet allocates to them
    annotations: Mapping[str, str] = field(default_factory=dict)
    started_s: float | None = None  # when the kubelet took it, in Unix time
    ended: bool = False
    labels: Mapping[str, str] = field(default_factory=dict)
    family: str = ""  # the workload of which it is a part, such as Deployment/web
    extended_claim: str = ""  # the ResourceClaim that stands for its limits on a DRA node

    @property
    def is_claimed(self) -> bool:
        return any(each.is_claimed for each in self.containers.values())

    @property
    def has_init_request(self) -> bool:
        """Such a pod's containers hand slices on to each other, so a fraction is of one size of card."""
        return any(c.kind == "init" and c.slice_count and not c.is_claimed for c in self.containers.values())

    @property
    def claim_names(self) -> set[str]:
        return {use.claim for each in self.containers.values() for use in each.claims}
