"""Where a namespace stands: its pools, and its pods that wait."""

from collections.abc import Iterable, Mapping

from fairslice.core.explain.model import CauseName, PodState
from fairslice.core.explain.waiting import sentence, why_waiting
from fairslice.core.messages import Message
from fairslice.core.pools.model import split_place
from fairslice.core.reports.pool_views import PoolView
from fairslice.core.scheduling.objects import ADMITTED


class WaitingPod(Message):
    pod: str
    place: int | None  # in its pool's queue, among the pods of all the pool's namespaces
    cause: CauseName
    summary: str


class QueueReport(Message):
    namespace: str
    pools: dict[str, PoolView]
    waiting: tuple[WaitingPod, ...]


def queue_report(namespace: str, pools: Mapping[str, PoolView], unbound: Iterable[PodState]) -> QueueReport:
    waiting = []
    for pod in unbound:
        if (admitted := pod.conditions.get(ADMITTED)) or pod.gpu_containers:
            cause = why_waiting(pod)
            place, _ = split_place(admitted.message if admitted else "")
            summary = sentence(split_place(cause.summary[:1].lower() + cause.summary[1:])[1])
            waiting.append(WaitingPod(pod=pod.name, place=place, cause=cause.name, summary=summary))
    waiting.sort(key=lambda each: (each.place is None, each.place or 0, each.pod))
    return QueueReport(namespace=namespace, pools=dict(sorted(pools.items())), waiting=tuple(waiting))
