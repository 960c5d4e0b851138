"""Turns the scheduler's cache into what a pass over the pools is told."""

import contextlib
import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from datetime import UTC, datetime
from fnmatch import fnmatchcase

from fairslice.controller.cluster_cache import ClusterCache
from fairslice.core.dra.claims import shared_claim
from fairslice.core.errors import InputError
from fairslice.core.placement.model import WHOLE_PPM, Request
from fairslice.core.pool_specs.policy import PoolPolicy
from fairslice.core.pools.model import DEFAULT_POOL, Gang, PoolPod, Promise, Settings, Snapshot
from fairslice.core.requests.request import GANG, POOL, PREEMPTIBLE, parse_preemptible
from fairslice.core.requests.selectors import selects
from fairslice.core.scheduling import constraints
from fairslice.core.scheduling.demand import WorkProgress, parse_gang, parse_progress
from fairslice.core.scheduling.objects import Budget, NodeInfo, PodInfo
from fairslice.core.scheduling.pod_index import Rollouts
from fairslice.core.units import SECOND

# Of the sets of nodes that constraints allow, so many may be kept that no pod needs any more.
_MOST_UNUSED_CONSTRAINTS = 100
_NO_NODES = frozenset[str]()

_EvictionKey = tuple[frozenset[str] | None, frozenset[str] | None, int, int]


class Snapshots:
    """It describes a pod again only if something about it has changed. `pods` and the rest are by UID."""

    def __init__(self, cluster: ClusterCache, settings: Settings, promises: Mapping[str, Promise]) -> None:
        self.pods: dict[str, PoolPod] = {}
        self.gangs: dict[str, set[str]] = defaultdict(set)
        self.invalid: dict[str, str] = {}  # the pods that are left out, and why
        self.updated: set[str] = set()  # described since the caller last emptied this
        self.namespaces = Counter[tuple[str, str]]()  # the pods of each namespace and pool
        # For the pods that it has turned away: the nodes that the scheduler found fit in all but GPUs.
        self.offers: dict[str, frozenset[str]] = {}
        self.need_offers: set[str] = set()  # the pods that may evict nobody until the scheduler has seen them

        self._cluster, self._cache, self._settings, self._promises = (
            cluster,
            cluster.cache,
            settings,
            promises,
        )
        self._basis: object = None
        self._budgets: Mapping[str, list[Budget]] = {}  # by namespace
        self._has_idle_rules = False
        self._with_idle_pods: set[str] = set()  # nodes
        self._nodes: dict[str, frozenset[str]] = {}  # by constraints
        self._constraints_in_use = 0
        self._accepted: Mapping[str, frozenset[str]] = {}
        self._judged: set[str] = set()  # the waiting pods with rules of which the scheduler has told us
        self._evicts_on: dict[_EvictionKey, frozenset[str]] = {}
        self._evicted_on: dict[_EvictionKey, frozenset[str]] = {}  # the same, of the last pass
        self._rollouts = Rollouts()
        self._namespace_of: dict[str, str] = {}
        self._succeeded: dict[str, str] = {}  # each one's gang
        self._others: dict[str, tuple[str, Request]] = {}  # the pods of no pool, with their nodes
        self._other_load: dict[str, Request] = {}
        self._busy_by_node: dict[str, Counter[str]] = {}
        self._busy_ppm = Counter[str]()  # by pool

    def begin(self, now_ns: int, accepted: Mapping[str, frozenset[str]]) -> None:
        """`accepted` has, for some pods, the only nodes that the scheduler accepts."""
        self._cache.changed_pods |= {*self._accepted, *accepted, *self._judged}
        now, reports = _moment(now_ns), self._cache.reports
        silent = {node for node in self._with_idle_pods if node not in reports or reports[node].is_stale(now)}
        self._with_idle_pods -= silent
        self._cache.changed_reports |= silent
        self._accepted, self._evicted_on, self._evicts_on = accepted, self._evicts_on, {}

    def catch_up(self, now_ns: int, most: int) -> bool:
        """Goes through up to so many changes, and returns whether that was all."""
        cache = self._cache
        self._follow_basis()
        self._follow_hosts()
        for _ in range(most):
            if cache.changed_pods:
                self._update(cache.changed_pods.pop(), now_ns)
            elif cache.changed_reports:
                self._follow_report(cache.changed_reports.pop(), now_ns)
            else:
                return True
        return False

    def take(self, now_ns: int) -> Snapshot:
        """Once it has caught up."""
        cluster, cache, cards = self._cluster, self._cache, self._cache.gpus_by_model
        now = _moment(now_ns)
        return Snapshot(
            now_ns,
            cluster.policy.limits(sum(cards.values()), now, cards) if cluster.policy else {},
            list(cache.nodes.values()),
            list(self.pods.values()),
            self._settings,
            other_load=dict(self._other_load),
            budgets={
                f"{b.namespace}/{b.name}": b.disruptions_allowed for b in cluster.budgets.items.values()
            },
            withheld=[each for placements in cache.withheld.values() for each in placements],
            succeeded=Counter(cache.gang_successes.deleted) + Counter(self._succeeded.values()),
            busy_gpus={pool: amount_ppm / WHOLE_PPM for pool, amount_ppm in self._busy_ppm.items()},
        )

    def allowed_nodes(self, text: str) -> frozenset[str]:
        """`text` is a pod's `constraints`. Equal sets are one object, which makes them quick to compare."""
        if text not in self._nodes:
            allowed = _allowed(text, self._cache.hosts.values())
            self._nodes[text] = next((each for each in self._nodes.values() if each == allowed), allowed)
        return self._nodes[text]

    def _follow_basis(self) -> None:
        cluster, budgets = self._cluster, defaultdict[str, list[Budget]](list)
        selectors = [(each.namespace, each.name, each.selector) for each in cluster.budgets.items.values()]
        if self._basis != (basis := (cluster.policy, set(self._cache.cards), selectors)):
            if self._basis is None:
                self._cache.changed_reports |= self._cache.reports.keys()
            for budget in cluster.budgets.items.values():
                budgets[budget.namespace].append(budget)
            self._basis, self._budgets = basis, budgets
            self._has_idle_rules = any(pool.idle for pool in cluster.policy.pools.values())
            self._cache.changed_pods |= self._cache.pods.keys()

    def _follow_hosts(self) -> None:
        """Only the nodes that have changed are judged again: each pod may have constraints of its own."""
        cache = self._cache
        names, cache.changed_hosts = cache.changed_hosts, set()
        if len(self._nodes) > self._constraints_in_use + _MOST_UNUSED_CONSTRAINTS:
            in_use = {workload.constraints for workload in cache.pods.values()}
            self._nodes = {text: nodes for text, nodes in self._nodes.items() if text in in_use}
            self._constraints_in_use = len(self._nodes)
        hosts, outdated = [cache.hosts[name] for name in names if name in cache.hosts], set()
        for text, nodes in self._nodes.items() if names else ():
            if (allowed := _allowed(text, hosts)) != nodes & names:
                self._nodes[text] = nodes - names | allowed
                outdated.add(text)
        if outdated:
            cache.changed_pods.update(uid for uid, each in cache.pods.items() if each.constraints in outdated)

    def _follow_report(self, node: str, now_ns: int) -> None:
        report, busy_ppm = self._cache.reports.get(node), Counter[str]()
        for uid in self._cache.gpu_pods_on(node) if self._has_idle_rules else ():
            self._update(uid, now_ns)
        for gpu in report.gpus if report else ():
            for tenant in gpu.tenants:
                if pod := self.pods.get(tenant.pod_uid or ""):
                    busy_ppm[pod.pool] += round(tenant.busy * gpu.part * WHOLE_PPM)
        self._busy_ppm.subtract(self._busy_by_node.pop(node, {}))
        if busy_ppm:
            self._busy_by_node[node] = busy_ppm
            self._busy_ppm.update(busy_ppm)

    def _update(self, uid: str, now_ns: int) -> None:
        cache = self._cache
        workload, placements, pod = cache.pods.get(uid), cache.placements.get(uid, ()), None
        self.updated.add(uid)
        self.invalid.pop(uid, None)
        self.need_offers.discard(uid)
        self._judged.discard(uid)
        self._succeeded.pop(uid, None)
        if not workload or workload.node:
            self.offers.pop(uid, None)
        if other := self._others.pop(uid, None):
            self._add_other_load(*other, -1)
        # A claim from before there was a controller shows only in its node's report.
        is_pool_work = bool(workload and (workload.is_pool_work or (placements and placements[0].gpus)))
        cache.changed_pods |= self._rollouts.note(uid, workload if is_pool_work else None, bool(placements))

        if not (workload and is_pool_work):
            if placements:
                self._others[uid] = placements[0].node, placements[0].request
                self._add_other_load(*self._others[uid], +1)
        elif workload.pod.ended:
            if workload.succeeded and GANG in workload.pod.labels:
                self._succeeded[uid] = f"{workload.pod.namespace}/{workload.pod.labels[GANG]}"
        elif placements:
            pod = self._describe_bound(workload, now_ns)
        elif workload.ours and not workload.leaving_since_s and set(workload.gates) <= {POOL}:
            try:
                pod = self._describe_waiting(workload)
            except InputError as error:
                self.invalid[uid] = str(error)
        if pod and uid in self._promises:
            pod = _with_promise(pod, self._promises[uid])
        if pod != self.pods.get(uid):
            self._replace(uid, pod)

    def _replace(self, uid: str, pod: PoolPod | None) -> None:
        if old := self.pods.pop(uid, None):
            key = self._namespace_of.pop(uid), old.pool
            self.namespaces[key] -= 1
            if not self.namespaces[key]:
                del self.namespaces[key]
            if old.gang:
                self.gangs[old.gang.name].remove(uid)
                if not self.gangs[old.gang.name]:
                    del self.gangs[old.gang.name]
        if pod:
            self.pods[uid], self._namespace_of[uid] = pod, self._cache.pods[uid].pod.namespace
            self.namespaces[self._namespace_of[uid], pod.pool] += 1
            if pod.gang:
                self.gangs[pod.gang.name].add(uid)
        if not (old and pod and old.pool == pod.pool):  # whose its use is
            self._cache.changed_reports.update(
                each.placements[0].node for each in (old, pod) if each and each.placements
            )

    def _add_other_load(self, node: str, request: Request, sign: int) -> None:
        before = self._other_load.pop(node, Request())
        cpu_milli = before.cpu_milli + sign * request.cpu_milli
        memory_mib = before.host_memory_mib + sign * request.host_memory_mib
        if cpu_milli or memory_mib:
            self._other_load[node] = Request(cpu_milli, memory_mib, gpus=0)

    def _describe_waiting(self, workload: PodInfo) -> PoolPod:
        uid, pod = workload.uid, workload.pod
        for name, other in self._cache.claim_users.of(workload):
            if other in self._cache.placements:
                raise shared_claim(name, (self._cache.pods[other].pod.name, pod.name))
        gang, nodes = parse_gang(pod.labels, pod.annotations), self.allowed_nodes(workload.constraints)
        if uid in self._accepted:
            nodes &= self._accepted[uid]
        return PoolPod(
            uid,
            self._cluster.policy.pool_of(pod.namespace, pod.labels.get(POOL)),
            workload.priority,
            int(workload.created_s * SECOND),
            self._cache.demand(uid).parts,
            nodes,
            Gang(f"{pod.namespace}/{gang[0]}", gang[1]) if gang else None,
            name=pod.name,
            preemptible=self._preemptible(workload, parse_preemptible(pod.labels)),
            evicts=_evicts(workload),
            evicts_on=self._nodes_to_evict_on(workload, nodes) if workload.has_other_rules else None,
            may_borrow=self._rollouts.has(workload),
        )

    def _nodes_to_evict_on(self, workload: PodInfo, nodes: frozenset[str]) -> frozenset[str]:
        """The scheduler also refuses a node for CPU or memory that victims hold, and then tells us no
        more."""
        offer, ledger = self.offers.get(workload.uid), self._cache.placer.cluster
        if offer is None and not workload.unschedulable:
            self.need_offers.add(workload.uid)
            return _NO_NODES
        self._judged.add(workload.uid)
        if (key := (nodes, offer, workload.cpu_milli, workload.host_memory_mib)) not in self._evicts_on:
            is_full = (ledger.free_cpu_milli < workload.cpu_milli) | (
                ledger.free_host_memory_mib < workload.host_memory_mib
            )
            found = nodes & (offer or _NO_NODES).union(ledger.names(is_full.nonzero()[0]))
            self._evicts_on[key] = self._evicted_on[key] if self._evicted_on.get(key) == found else found
        return self._evicts_on[key]

    def _describe_bound(self, workload: PodInfo, now_ns: int) -> PoolPod:
        cache, uid, pod = self._cache, workload.uid, workload.pod
        plan, placements, progress = cache.plans.get(uid), cache.placements[uid], WorkProgress()
        pool = plan.pool if plan else DEFAULT_POOL
        if pool == DEFAULT_POOL:
            pool = _pool_since(self._cluster.policy, pod.namespace)
        # A pod that has given itself more grace than an eviction would is a victim like any other.
        leaves_soon = workload.grace_s * SECOND <= self._settings.longest_grace_ns
        leaving_since_s = workload.leaving_since_s if leaves_soon else None
        with contextlib.suppress(InputError):
            progress = parse_progress(pod.annotations)
        gpus = report.gpus if (report := cache.reports.get(placements[0].node)) else ()
        idle_s = 0
        if self._has_idle_rules and report and not report.is_stale(_moment(now_ns)):
            idle_s = min(
                (each.idle_seconds for gpu in gpus for each in gpu.tenants if each.pod_uid == uid), default=0
            )
        if idle_s:
            self._with_idle_pods.add(placements[0].node)
        return PoolPod(
            uid,
            pool,
            workload.priority,
            int(workload.created_s * SECOND),
            tuple(placement.request for placement in placements),
            gang=Gang(f"{pod.namespace}/{plan.gang}", plan.gang_size) if plan and plan.gang_size else None,
            preemptible=self._preemptible(workload, plan.preemptible if plan else None),
            may_borrow=bool(plan and plan.may_borrow),
            placements=placements,
            started_ns=int((workload.bound_s or workload.created_s) * SECOND) if workload.node else now_ns,
            leaving_since_ns=int(leaving_since_s * SECOND) if leaving_since_s else None,
            budgets=tuple(
                f"{each.namespace}/{each.name}"
                for each in self._budgets.get(pod.namespace, ())
                if each.selector is not None and selects(each.selector, pod.labels)
            ),
            progress=progress.done,
            checkpoint_ns=None if progress.checkpoint_s is None else int(progress.checkpoint_s * SECOND),
            model=next((gpu.model for gpu in gpus if gpu.uuid in placements[0].gpus), ""),
            idle_ns=idle_s * SECOND,
            idle_warned_ns=None if workload.idle_warned_s is None else int(workload.idle_warned_s * SECOND),
        )

    def _preemptible(self, workload: PodInfo, stated: bool | None) -> bool | None:
        patterns = self._settings.preemptible_classes if stated is None and workload.priority_class else ()
        return True if any(fnmatchcase(workload.priority_class, each) for each in patterns) else stated


def _moment(time_ns: int) -> datetime:
    return datetime.fromtimestamp(time_ns / SECOND, UTC)


def _evicts(workload: PodInfo) -> bool | None:
    """A guarantee must serve a team that has never heard of priority classes."""
    if workload.never_evicts:
        return False
    return None if workload.priority_class or PREEMPTIBLE in workload.pod.labels else True


def _allowed(text: str, hosts: Iterable[NodeInfo]) -> frozenset[str]:
    spec = json.loads(text)
    return frozenset(
        each.name for each in hosts if constraints.allows(spec, each.name, each.labels, each.taints)
    )


def _pool_since(policy: PoolPolicy, namespace: str) -> str:
    """For a pod that started in the default pool: its namespace's own, if it may no longer use that one.

    Its label plays no part, since its owner could move it to a pool that is full.
    """
    for label in (DEFAULT_POOL, None):
        with contextlib.suppress(InputError):
            return policy.pool_of(namespace, label)
    return DEFAULT_POOL


def _with_promise(pod: PoolPod, promise: Promise) -> PoolPod:
    """A promise was for the request as it stood. A pod whose owner has changed that begins again."""
    promised = tuple(placement.request for placement in promise.placements)
    return pod._replace(promise=promise) if pod.placements or promised in ((), pod.parts) else pod
