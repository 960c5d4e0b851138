"""Who has what: the reports of nodes, pools and pods, side by side."""

from collections.abc import Collection, Mapping
from datetime import datetime

from fairslice.core.devices.links import Links
from fairslice.core.messages import Message
from fairslice.core.reports.node_reports import NodeReport
from fairslice.core.reports.pod_reports import ElasticMemory, Pace, PodReport
from fairslice.core.reports.profiles import Profile
from fairslice.core.units import SLICE_BYTES


class Line(Message):
    """What is reserved and used of one GPU."""

    node: str
    index: int
    uuid: str
    model: str
    sharing: str
    card_bytes: int
    reserved_bytes: int
    used_bytes: int
    time_share: float
    busy: float
    waiting: float
    reported_at: datetime
    stale: bool


class GpuLine(Line):
    """By all its tenants, so `waiting` is the mean number that waited."""

    problem: str | None
    slowdowns: tuple[str, ...]
    links: Links
    nvlink_peers: tuple[int, ...]  # by index


class PoolLine(Message):
    """A Pool's status. The figures are numbers of GPUs."""

    name: str
    guarantee: float = 0
    maximum: float | None = None
    in_use: float = 0
    borrowed: float = 0
    measured: float = 0
    waiting: int = 0  # pods


class ContainerLine(Line):
    """A container has one for each of its GPUs."""

    namespace: str
    pod: str
    container: str
    pool: str
    refusals: int
    time_limit: float
    throttled: float
    idle_since: datetime | None
    enforced: bool
    profile: Profile | None
    memory: ElasticMemory | None


class Overview(Message):
    at: datetime
    namespace: str | None  # of the containers; None: all
    gpus: tuple[GpuLine, ...]
    pools: tuple[PoolLine, ...]
    containers: tuple[ContainerLine, ...]
    notes: tuple[str, ...] = ()  # what is missing, and why


def overview(
    nodes: Mapping[str, NodeReport],
    pools: Collection[PoolLine],
    pods: Collection[PodReport],
    now: datetime,
    namespace: str | None = None,
    only_node: str | None = None,
) -> Overview:
    gpus = [
        line for name in nodes if only_node in (None, name) for line in _gpu_lines(name, nodes[name], now)
    ]
    # A pod's report is rarely repeated, so its node's is the first to show that their agent is silent.
    silent = {gpu.node for gpu in gpus if gpu.stale}
    containers = [
        line
        for pod in pods
        if only_node in (None, pod.node) and namespace in (None, pod.namespace)
        for line in _container_lines(pod, pod.node in silent or pod.is_stale(now))
    ]
    return Overview(
        at=now,
        namespace=namespace,
        gpus=tuple(sorted(gpus, key=lambda line: (line.node, line.index))),
        pools=tuple(sorted(pools, key=lambda line: line.name)),
        containers=tuple(
            sorted(containers, key=lambda c: (c.node, c.index, c.namespace, c.pod, c.container))
        ),
    )


def _gpu_lines(node: str, report: NodeReport, now: datetime) -> list[GpuLine]:
    return [
        GpuLine(
            node=node,
            index=gpu.index,
            uuid=gpu.uuid,
            model=gpu.model,
            sharing=gpu.sharing,
            card_bytes=gpu.slices * SLICE_BYTES,
            reserved_bytes=gpu.reserved_slices * SLICE_BYTES,
            used_bytes=gpu.used_bytes,
            time_share=gpu.reserved_time,
            busy=gpu.busy,
            waiting=gpu.waiting,
            problem=gpu.problem,
            slowdowns=gpu.slowdowns,
            links=gpu.links,
            nvlink_peers=tuple(
                other.index
                for other in report.gpus
                if other is not gpu and other.links.nvlink_group == gpu.links.nvlink_group is not None
            ),
            reported_at=report.reported_at,
            stale=report.is_stale(now),
        )
        for gpu in report.gpus
    ]


def _container_lines(pod: PodReport, stale: bool) -> list[ContainerLine]:
    return [
        ContainerLine(
            namespace=pod.namespace,
            pod=pod.name,
            container=container.name,
            pool=pod.pool,
            node=pod.node,
            index=gpu.index,
            uuid=gpu.uuid,
            model=gpu.model,
            sharing=gpu.sharing,
            card_bytes=gpu.card_bytes,
            reserved_bytes=gpu.quota_bytes,
            used_bytes=max(gpu.used_bytes - (container.memory.suspended_bytes if container.memory else 0), 0),
            refusals=gpu.refusal.count if gpu.refusal else 0,
            time_share=container.time_share,
            time_limit=container.time_limit,
            busy=pace.busy,
            waiting=pace.waiting,
            throttled=pace.throttled,
            # The time of a process that is not held is not measured.
            idle_since=None
            if gpu.unenforced_bytes or container.enforcement == "off"
            else container.idle_since,
            enforced=container.enforcement == "enforce" and not gpu.unenforced_bytes,
            profile=container.profile,
            memory=container.memory,
            reported_at=pod.reported_at,
            stale=stale,
        )
        for container in pod.containers
        if not container.ended
        for pace in [container.recent or Pace()]
        for gpu in container.gpus
    ]
