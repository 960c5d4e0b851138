"""The few pods that a part of the controller looks for, so that it need not go through 100,000 others."""

from collections import Counter, defaultdict
from collections.abc import Mapping

from fairslice.core.allocation.granted import GRANTED
from fairslice.core.requests.memory import RESIZE
from fairslice.core.requests.request import CLAIMS, GPU_POD, PREFIX
from fairslice.core.scheduling.objects import STAND_IN, PodInfo


class PodIndex:
    """Each is a set of UIDs."""

    def __init__(self) -> None:
        self.needing_a_pass: set[str] = set()
        self.unschedulable: set[str] = set()
        self.stand_ins: set[str] = set()
        self.unlabelled: set[str] = set()  # GPU pods from before the webhook labelled them
        self.ended_with_claims: set[str] = set()  # that the controller made for their limits
        self.resizing: set[str] = set()  # they may have asked for a resize, or have been granted one

    def note(self, uid: str, workload: PodInfo | None) -> None:
        live = workload if workload and not workload.pod.ended else None
        for members, belongs in (
            (self.needing_a_pass, live and live.needs_a_pass),
            (self.unschedulable, live and live.unschedulable),
            (self.stand_ins, workload and STAND_IN in workload.pod.labels),
            (self.unlabelled, live and GPU_POD not in live.pod.labels and live.uses_gpu),
            (self.resizing, live and live.node and live.uses_gpu and _may_resize(live.pod.annotations)),
            (self.ended_with_claims, workload and not live and workload.ours and workload.pod.extended_claim),
        ):
            if belongs:
                members.add(uid)
            else:
                members.discard(uid)


def _may_resize(annotations: Mapping[str, str]) -> bool:
    return (
        PREFIX + RESIZE in annotations
        or GRANTED in annotations
        or RESIZE in annotations.get(PREFIX + "containers", "")
    )


class ClaimUsers:
    """The pods that name each ResourceClaim, among those whose GPUs come from one."""

    def __init__(self) -> None:
        self._users: dict[tuple[str, str], set[str]] = defaultdict(set)  # by namespace and name

    def note(self, uid: str, former: PodInfo | None, workload: PodInfo | None) -> set[str]:
        """Returns the pods that share a claim with it, or did."""
        old, new = _claims_of(former), _claims_of(workload)
        for key in old - new:
            self._users[key].discard(uid)
            if not self._users[key]:
                del self._users[key]
        for key in new:
            self._users[key].add(uid)
        return {each for key in old | new for each in self._users.get(key, ())}

    def of(self, workload: PodInfo) -> list[tuple[str, str]]:
        """Each of its claims' names, with the UID of each other pod that names it."""
        return [
            (key[1], uid) for key in _claims_of(workload) for uid in self._users[key] if uid != workload.uid
        ]


def _claims_of(workload: PodInfo | None) -> set[tuple[str, str]]:
    if not workload or workload.pod.ended or CLAIMS not in workload.pod.annotations:
        return set()
    return {(workload.pod.namespace, name) for name in workload.pod.claim_names}


class Rollouts:
    """A Deployment's waiting pod is of a rollout if another of its ReplicaSets has GPU pods on nodes."""

    def __init__(self) -> None:
        self._owners: dict[tuple[str, str], Counter[str]] = defaultdict(Counter)  # by namespace and family
        self._waiting: dict[tuple[str, str], set[str]] = defaultdict(set)
        self._known: dict[str, tuple[tuple[str, str], str | None]] = {}  # with its owner, if it is placed

    def has(self, workload: PodInfo) -> bool:
        return any(
            owner != workload.owner
            for owner in self._owners.get((workload.pod.namespace, workload.family), ())
        )

    def note(self, uid: str, workload: PodInfo | None, is_placed: bool) -> set[str]:
        """Returns the waiting pods for which the answer may have changed."""
        new = None
        if (
            workload
            and workload.owner_kind == "ReplicaSet"
            and not (workload.leaving_since_s or workload.pod.ended)
        ):
            new = (workload.pod.namespace, workload.family), workload.owner if is_placed else None
        old, affected = self._known.pop(uid, None), set[str]()
        if new:
            self._known[uid] = new
        for entry, sign in ((old, -1), (new, +1)) if old != new else ():
            if entry:
                family, owner = entry
                if owner is None:
                    self._waiting[family] ^= {uid}
                else:
                    self._owners[family] += Counter({owner: sign})
                    if self._owners[family][owner] == max(sign, 0):  # its first pod, or its last
                        affected |= self._waiting[family]
                if not (self._owners[family] or self._waiting[family]):
                    del self._owners[family], self._waiting[family]
        return affected
