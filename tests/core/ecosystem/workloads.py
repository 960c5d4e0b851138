"""Objects in the shapes that other systems write."""

KAI_GROUP = "scheduling.run.ai/v2alpha2"
VOLCANO_GROUP = "scheduling.volcano.sh/v1beta1"
COSCHEDULING_GROUP = "scheduling.x-k8s.io/v1alpha1"


def nvidia(**amounts):
    return {"nvidia.com/" + key.replace("_", "-"): str(amount) for key, amount in amounts.items()}


def pod(name="p", limits=None, annotations=None, labels=None, namespace="team", **spec):
    main = {"name": "main", "image": "none", "resources": {"limits": limits or {}}}
    metadata = {
        "name": name,
        "namespace": namespace,
        "annotations": annotations or {},
        "labels": labels or {},
    }
    spec = {"containers": [main], "terminationGracePeriodSeconds": 0, **spec}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}


def kai_pod(name="p", gpus=1, **fields):
    return pod(name, nvidia(gpu=gpus) if gpus else {}, schedulerName="kai-scheduler", **fields)


def owner(api_version, kind, labels=None, name="work", namespace="team", **spec):
    metadata = {"name": name, "namespace": namespace, "labels": labels or {}}
    return {"apiVersion": api_version, "kind": kind, "metadata": metadata, "spec": spec}


def pod_group(api_version=KAI_GROUP, name="group", **fields):
    return owner(api_version, "PodGroup", name=name, **fields)


def pod_group_crd(api_version):
    group, version = api_version.split("/")
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"podgroups.{group}"},
        "spec": {
            "group": group,
            "scope": "Namespaced",
            "names": {"kind": "PodGroup", "plural": "podgroups"},
            "versions": [{"name": version, "served": True, "storage": True, "schema": schema}],
        },
    }


def osmo_group(name, pool, priority, tasks=1, gpus=1, namespace="flows"):
    """A PodGroup, and then its pods."""
    queue = f"osmo-pool-{namespace}-{pool}"
    labels = {"kai.scheduler/queue": queue, "runai/queue": queue}
    spec = {"queue": queue, "priorityClassName": f"osmo-{priority}", "minMember": tasks}
    fields = {"annotations": {"pod-group-name": name}, "labels": labels, "namespace": namespace}
    pods = [kai_pod(f"{name}-{number}", gpus, **fields) for number in range(tasks)]
    for each in pods:
        each["spec"]["containers"].append({"name": "osmo-ctrl", "image": "none"})
    return [pod_group(name=name, labels=labels, namespace=namespace, **spec), *pods]


def hkube_pod(name="p", gpu=0, queue=None, memory_mib=None, fraction=None, **fields):
    """For an algorithm with this `gpu` and these values in its `kaiObject`."""
    stated = {"nvidia.com/gpu": gpu, "gpu-memory": memory_mib, "gpu-fraction": fraction}
    limits = nvidia(gpu=gpu) if gpu >= 1 else {}
    item = pod(name, limits, {key: str(value) for key, value in stated.items() if value}, **fields)
    item["spec"]["containers"][0]["name"] = "algorunner"
    item["spec"]["containers"].insert(0, {"name": "worker", "image": "none"})
    if queue:
        item["metadata"]["labels"]["runai/queue"] = queue
        item["spec"]["schedulerName"] = "kai-scheduler"
    return item
