"""Cluster Autoscaler's judgement, as its source has it: by nodes' totals, and with no extender."""

from collections import Counter

from kubernetes.utils import parse_quantity

GPU_LABEL = "cloud.google.com/gke-accelerator"


def is_ready(node):
    """processors/customresources/gpu_processor.go"""
    offered = node["status"]["allocatable"]
    has_gpu = any(offered.get(name, "0") != "0" for name in ("nvidia.com/gpu", "microsoft.com/directx"))
    return has_gpu or GPU_LABEL not in node["metadata"]["labels"]


def is_removable(node):
    """simulator/utilization/info.go rates such a node by nvidia.com/gpu alone, so only the annotation saves
    it."""
    return (
        node["metadata"].get("annotations", {}).get("cluster-autoscaler.kubernetes.io/scale-down-disabled")
        != "true"
    )


def nodes_to_add(nodes, pods, template):
    """It places the unschedulable pods on the nodes that there are, and packs the rest on copies of the
    template."""
    places = [
        (node, [p for p in pods if p["spec"].get("nodeName") == node["metadata"]["name"]]) for node in nodes
    ]
    for pod in sorted(
        filter(_is_unschedulable, pods), key=lambda each: each["metadata"]["creationTimestamp"]
    ):
        there = next((others for node, others in places if _fits(pod, node, others)), None)
        if there is not None:
            there.append(pod)
        elif _fits(pod, template, []):
            places.append((template, [pod]))
    return len(places) - len(nodes)


def _is_unschedulable(pod):
    reasons = {each["type"]: each.get("reason") for each in pod["status"].get("conditions", [])}
    return "nodeName" not in pod["spec"] and reasons.get("PodScheduled") == "Unschedulable"


def _fits(pod, node, others):
    wanted = Counter()
    for container in (container for each in (pod, *others) for container in each["spec"]["containers"]):
        wanted.update(
            {key: parse_quantity(size) for key, size in container["resources"].get("requests", {}).items()}
        )
    labels, affinity = node["metadata"]["labels"], pod["spec"].get("affinity", {})
    required = "requiredDuringSchedulingIgnoredDuringExecution"
    terms = affinity.get("nodeAffinity", {}).get(required, {}).get("nodeSelectorTerms", [])
    shunned = [
        term["labelSelector"]["matchLabels"] for term in affinity.get("podAntiAffinity", {}).get(required, [])
    ]
    return (
        all(size <= parse_quantity(node["status"]["allocatable"].get(key, 0)) for key, size in wanted.items())
        and pod["spec"].get("nodeSelector", {}).items() <= labels.items()
        and (
            not terms or any(all(_holds(each, labels) for each in term["matchExpressions"]) for term in terms)
        )
        and not any(
            each.items() <= other["metadata"].get("labels", {}).items()
            for each in shunned
            for other in others
        )
    )


def _holds(requirement, labels):
    return (labels.get(requirement["key"]) in requirement["values"]) == (requirement["operator"] == "In")
