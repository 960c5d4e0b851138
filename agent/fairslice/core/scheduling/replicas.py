"""Knows where the pods of one owner are, to keep them on different GPUs or physical hosts."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

from fairslice.core.placement.model import Placement
from fairslice.core.scheduling.objects import PodInfo


class Replicas:
    def __init__(self) -> None:
        self._hosts: dict[str, str] = {}  # by node, where it is known
        self._nodes: dict[str, dict[str, str]] = defaultdict(dict)  # by owner, then by UID
        self._expected: dict[str, Placement] = {}  # by UID

    def set_host(self, node: str, host: str | None) -> None:
        if host:
            self._hosts[node] = host
        else:
            self._hosts.pop(node, None)

    def set_node(self, workload: PodInfo, node: str | None) -> None:
        """Where a pod is, or is expected: the scheduler asks about the next before it has bound the last."""
        if node and workload.owner and workload.ours and not (workload.pod.ended or workload.leaving_since_s):
            self._nodes[workload.owner][workload.uid] = node
        elif workload.owner in self._nodes:
            self._expected.pop(workload.uid, None)
            self._nodes[workload.owner].pop(workload.uid, None)
            if not self._nodes[workload.owner]:
                del self._nodes[workload.owner]

    def expect(self, workload: PodInfo, placement: Placement) -> None:
        self.set_node(workload, placement.node)
        if workload.uid in self._nodes.get(workload.owner, ()):
            self._expected[workload.uid] = placement

    def fellows(self, workload: PodInfo, bound: Mapping[str, Sequence[Placement]]) -> list[Placement]:
        others = (uid for uid in self._nodes.get(workload.owner, ()) if uid != workload.uid)
        return [each for uid in others for each in bound.get(uid) or filter(None, [self._expected.get(uid)])]

    def crowding(self, workload: PodInfo, nodes: Sequence[str]) -> list[int] | None:
        """How many of its fellows share each node's host. A node whose host is unknown has one to itself."""
        hosts, fellows = self._hosts, self._nodes.get(workload.owner)
        if not (hosts and fellows):
            return None
        counts = Counter(hosts.get(node, node) for uid, node in fellows.items() if uid != workload.uid)
        return [counts[hosts.get(node, node)] for node in nodes]
