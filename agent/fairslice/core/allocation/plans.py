"""The controller's plan for a pod, and how a node finds it though the kubelet does not name the pod."""

from collections.abc import Collection, Mapping
from typing import Annotated, Literal

from pydantic import Field, ValidationError

from fairslice.core.messages import Message
from fairslice.core.requests.pods import Pod
from fairslice.core.requests.request import PREFIX
from fairslice.core.tenants.tenant import Owner

PLAN = PREFIX + "plan"


class Place(Message):
    """What is reserved on each of `gpus`. Containers share a place if one reuses another's slices."""

    containers: tuple[str, ...]
    gpus: tuple[str, ...] = Field(min_length=1)
    slices: int = Field(ge=1)
    time_ppm: int | None = Field(default=None, ge=0)  # None: its part of the card's memory
    # If set, the container gets this part of each GPU, which is `slices` on the smallest. Its pod's limits
    # may state fewer slices, as they were written before the GPU was known.
    fraction_ppm: int | None = Field(default=None, ge=1, le=1_000_000)


class PodPlan(Message):
    """All that counts about a running pod is here, since its owner can change its labels and annotations."""

    version: Literal[1] = 1
    places: tuple[Place, ...]
    time_shares: dict[str, Annotated[float, Field(ge=0, le=1)]] = Field(default_factory=dict)  # by container
    pool: str = "default"
    pool_weight: float = Field(default=1, gt=0)
    gang: str | None = None
    gang_size: int | None = None
    preemptible: bool | None = None  # if its label said so
    may_borrow: bool | None = None  # it started in a rollout
    gang_succeeded: int | None = None  # members that have Succeeded, and been deleted since

    @classmethod
    def of(cls, pod: Pod) -> "PodPlan | None":
        try:
            return cls.model_validate_json(pod.annotations[PLAN])
        except (KeyError, ValidationError):
            return None

    def text(self) -> str:
        return self.model_dump_json(exclude_none=True)

    def fraction_ppm_of(self, container: str) -> int:
        return next((place.fraction_ppm or 0 for place in self.places if container in place.containers), 0)

    def gpus_of(self, container: str) -> frozenset[str]:
        return frozenset(gpu for place in self.places if container in place.containers for gpu in place.gpus)


def under_admission(
    count: int, listed: Mapping[Owner, Collection[str]], pods: Collection[Pod], served: Collection[Owner]
) -> list[tuple[Pod, Owner]]:
    """The containers for which the kubelet may now be asking `count` slices: at most one of each pod.

    The kubelet admits one pod at a time, and lists it meanwhile. So nearly always there is one container
    that is listed, asks for this many and has none. Ordinary init containers are never listed; for them it
    must do that the pod has not started, and that they are not among those already `served`.
    """
    listed_pods = {(owner.namespace, owner.pod) for owner in listed}
    found = []
    for pod in pods:
        if pod.ended or (pod.namespace, pod.name) not in listed_pods or pod.extended_claim or pod.is_claimed:
            continue
        for name, container in pod.containers.items():
            owner = Owner(pod.namespace, pod.name, name, pod.uid)
            if container.kind == "init":
                waits = pod.started_s is None and owner not in served
            else:
                waits = not listed.get(Owner(pod.namespace, pod.name, name))
            if waits and container.slice_count == count:
                found.append((pod, owner))
                break
    return found
