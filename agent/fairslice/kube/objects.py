"""Reads the API's objects into what the controller knows of them."""

import json
import logging
import math
import sys

from pydantic import ValidationError

from fairslice.core.ecosystem import nvidia
from fairslice.core.ecosystem.priorities import OUR_CLASSES
from fairslice.core.pool_specs.quotas import QUOTA_KEY
from fairslice.core.reports.node_reports import NodeReport
from fairslice.core.requests.mutable_pod import NVIDIA_GPU
from fairslice.core.requests.pods import peak
from fairslice.core.requests.request import API, CLAIMS, CLAIMS_SCHEDULER, OUR_SCHEDULERS, PREFIX, RESOURCE
from fairslice.core.scheduling.constraints import REQUIRED
from fairslice.core.scheduling.objects import (
    ADMITTED,
    CHANGING_API,
    IDLE,
    INSTANCE,
    Budget,
    NodeInfo,
    PodInfo,
)
from fairslice.core.units import MIB, parse_quantity
from fairslice.kube.api import Object
from fairslice.kube.events import JOB_FINALIZER
from fairslice.kube.pods import containers_of, owner_of, read_pod, read_time_s

log = logging.getLogger(__name__)

# Larger figures are cut to this, so that no sum of them overflows the ledger's integers.
_HUGE = 2**40
_CORDON = {"key": "node.kubernetes.io/unschedulable", "effect": "NoSchedule"}


def read_pod_info(item: Object) -> PodInfo:
    metadata, spec, status = item["metadata"], item["spec"], item.get("status", {})
    conditions = {each["type"]: each for each in status.get("conditions", [])}
    deadline_s, told = read_time_s(metadata.get("deletionTimestamp")), conditions.get(ADMITTED)
    node, idle = spec.get("nodeName", ""), conditions.get(IDLE, {})
    return PodInfo(
        read_pod(item),
        node,
        ours=spec.get("schedulerName") in OUR_SCHEDULERS,
        cpu_milli=min(_requested(spec, "cpu", scale=1000), _HUGE),
        host_memory_mib=min(math.ceil(_requested(spec, "memory") / MIB), _HUGE),
        priority=spec.get("priority", 0),
        priority_class=sys.intern(spec.get("priorityClassName", "")),
        # Our own classes say Never only to keep the default scheduler from preempting.
        never_evicts=spec.get("preemptionPolicy") == "Never"
        and spec.get("priorityClassName") not in OUR_CLASSES,
        created_s=read_time_s(metadata.get("creationTimestamp")) or 0,
        bound_s=read_time_s(conditions.get("PodScheduled", {}).get("lastTransitionTime")) if node else None,
        leaving_since_s=deadline_s and deadline_s - metadata.get("deletionGracePeriodSeconds", 0),
        grace_s=metadata.get("deletionGracePeriodSeconds", spec.get("terminationGracePeriodSeconds", 30)),
        succeeded=status.get("phase") == "Succeeded",
        unschedulable=conditions.get("PodScheduled", {}).get("reason") == "Unschedulable",
        has_claims=any("persistentVolumeClaim" in each for each in spec.get("volumes", ())),
        gates=tuple(gate["name"] for gate in spec.get("schedulingGates", [])),
        constraints="" if node else _constraints(spec, CLAIMS in metadata.get("annotations", {})),
        told=(told.get("reason", ""), told.get("message", "")) if told else None,
        idle_warned_s=read_time_s(idle.get("lastTransitionTime")) if idle.get("status") == "True" else None,
        owner=owner_of(metadata).get("uid", ""),
        owner_kind=sys.intern(owner_of(metadata).get("kind", "")),
        is_counted_by_job=JOB_FINALIZER in metadata.get("finalizers", ()),
        has_other_rules=not node and _has_other_rules(spec),
        scheduler=sys.intern(spec.get("schedulerName", "")),
        other_devices=() if node else _other_devices(spec),
        nvidia_gpus=min(_requested(spec, NVIDIA_GPU), _HUGE),
    )


def _requested(spec: Object, resource: str, scale: int = 1) -> int:
    """As the scheduler counts it."""

    def amount(amounts: Object) -> int:
        return math.ceil(parse_quantity(amounts.get(resource, 0)) * scale)

    def request(owner: Object) -> int:
        return amount(owner.get("resources", {}).get("requests", {}))

    own = request(spec) or peak((request(each), kind) for each, kind in containers_of(spec))
    return own + amount(spec.get("overhead", {}))


def _has_other_rules(spec: Object) -> bool:
    containers, affinity = [each for each, _ in containers_of(spec)], spec.get("affinity", {})
    return bool(
        _other_devices(spec)
        or (spec.get("resourceClaims") and spec.get("schedulerName") != CLAIMS_SCHEDULER)
        or any(each.keys() & {"persistentVolumeClaim", "ephemeral"} for each in spec.get("volumes", ()))
        or any(REQUIRED in affinity.get(key, {}) for key in ("podAffinity", "podAntiAffinity"))
        or any(
            each.get("whenUnsatisfiable") == "DoNotSchedule"
            for each in spec.get("topologySpreadConstraints", ())
        )
        or any(port.get("hostPort") for each in containers for port in each.get("ports", ()))
        or _requested(spec, "ephemeral-storage")
    )


def _other_devices(spec: Object) -> tuple[str, ...]:
    keys = {key for each, _ in containers_of(spec) for key in each.get("resources", {}).get("limits", {})}
    return tuple(
        sorted(key for key in keys if "/" in key and not (key.startswith(PREFIX) or nvidia.is_resource(key)))
    )


def _constraints(spec: Object, is_claimed: bool) -> str:
    affinity = spec.get("affinity", {}).get("nodeAffinity", {})
    terms = affinity.get(REQUIRED, {}).get("nodeSelectorTerms", [])
    selector, tolerations = spec.get("nodeSelector", {}), spec.get("tolerations", [])
    if is_claimed:  # not in the pod itself: a kubelet that restarts would fail it, once the label had changed
        selector = selector | {API: "dra"}
        tolerations = [*tolerations, {"key": CHANGING_API["key"], "operator": "Exists"}]
    return sys.intern(json.dumps({"nodeSelector": selector, "terms": terms, "tolerations": tolerations}))


def read_node_info(item: Object) -> NodeInfo:
    allocatable, spec = item.get("status", {}).get("allocatable", {}), item.get("spec", {})
    cpu, memory_bytes, slices = (
        parse_quantity(allocatable.get(key, 0)) for key in ("cpu", "memory", RESOURCE)
    )
    is_changing = item["metadata"].get("labels", {}).get(API) == "dra" and RESOURCE in allocatable
    implied = [_CORDON] * bool(spec.get("unschedulable")) + [CHANGING_API] * is_changing
    return NodeInfo(
        item["metadata"]["name"],
        min(int(cpu * 1000), _HUGE),
        min(int(memory_bytes // MIB), _HUGE),
        int(slices),
        item["metadata"].get("labels", {}),
        (*spec.get("taints", ()), *implied),
        spec.get("providerID", ""),
        item["metadata"].get("annotations", {}).get(INSTANCE, ""),
        {
            key: int(parse_quantity(text))
            for key, text in allocatable.items()
            if "/" in key and key != RESOURCE
        },
    )


def read_gpu_node(item: Object) -> tuple[str, NodeReport | None]:
    name = item["metadata"]["name"]
    try:
        return name, NodeReport.model_validate(item.get("status"))
    except ValidationError as error:
        log.warning("node %s takes no GPU pods, as its GPUNode cannot be read: %s", name, error)
        return name, None


def read_budget(item: Object) -> Budget:
    metadata, allowed = item["metadata"], item.get("status", {}).get("disruptionsAllowed", 0)
    return Budget(metadata["namespace"], metadata["name"], item.get("spec", {}).get("selector"), allowed)


def read_slice_quota(item: Object) -> str:
    """A ResourceQuota's namespace if it counts slices, and else nothing."""
    return str(item["metadata"]["namespace"]) if QUOTA_KEY in item.get("spec", {}).get("hard", {}) else ""


def read_labels(item: Object) -> tuple[str, dict[str, str]]:
    return item["metadata"]["name"], item["metadata"].get("labels", {})
