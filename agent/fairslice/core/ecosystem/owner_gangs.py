"""The gangs that KAI makes by itself, from the kind of a pod's owner."""

from collections.abc import Mapping, Sequence

from fairslice.core.ecosystem.related import count, group_and_kind
from fairslice.core.errors import InputError
from fairslice.core.requests.fields import Field
from fairslice.core.requests.selectors import Json

_MOST_PARTS = 1000


def find(owners: Sequence[Json], labels: Mapping[str, str]) -> tuple[str, int] | None:
    """The name and size of the pod's gang, if it must start with other pods."""
    for owner in owners:
        (group, kind), spec = group_and_kind(owner), Field(owner)["spec"]
        if group == "kubeflow.org" and kind.endswith("Job"):
            part, size = "", _kubeflow(spec, labels)
        elif (group, kind) == ("ray.io", "RayCluster"):
            part, size = "", _ray(spec)
        elif (group, kind) == ("jobset.x-k8s.io", "JobSet"):
            part, size = _job_set(spec, labels)
        elif (group, kind) == ("leaderworkerset.x-k8s.io", "LeaderWorkerSet"):
            part, size = _leader_and_workers(spec, labels)
        else:
            continue
        if size <= 1:
            return None
        if not (name := Field(owner)["metadata"]["name"].value):
            raise _only_on_pods("the name of its owner")
        return "-".join(filter(None, [kind.lower(), str(name), part])), size
    return None


def _kubeflow(spec: Field, labels: Mapping[str, str]) -> int:
    roles = next((each.entries() for key, each in spec.entries().items() if key.endswith("ReplicaSpecs")), {})
    size = (
        count(spec["runPolicy"]["schedulingPolicy"]["minAvailable"])
        or count(spec["elasticPolicy"]["minReplicas"])
        or sum(count(role["replicas"], 1) for role in roles.values())
    )
    if spec["launcherCreationPolicy"].value != "WaitForWorkersReady":
        return size
    is_launcher = _label(labels, "training.kubeflow.org/job-role") == "launcher"
    return 1 if is_launcher else size - count(spec["mpiReplicaSpecs"]["Launcher"]["replicas"], 1)


def _ray(spec: Field) -> int:
    groups = spec["workerGroupSpecs"].items("", _MOST_PARTS)
    is_fixed = not spec["enableInTreeAutoscaling"].value
    return spec["headGroupSpec"].given + sum(
        (count(each["minReplicas"]) or is_fixed * count(each["replicas"])) * count(each["numOfHosts"], 1)
        for each in groups
        if not (each["suspend"].value or each["suspended"].value)
    )


def _job_set(spec: Field, labels: Mapping[str, str]) -> tuple[str, int]:
    jobs, part = spec["replicatedJobs"].items("", _MOST_PARTS), ""
    in_order = spec["startupPolicy"]["startupPolicyOrder"].value == "InOrder"
    if in_order or any(each["dependsOn"].value for each in jobs):
        part = _label(labels, "jobset.sigs.k8s.io/replicatedjob-name")
        jobs = [each for each in jobs if each["name"].value == part]

    def at_once(job: Field) -> int:
        parallelism = count(job["parallelism"], 1)
        return min(parallelism, count(job["completions"], parallelism))

    return part, sum(count(each["replicas"], 1) * at_once(each["template"]["spec"]) for each in jobs)


def _leader_and_workers(spec: Field, labels: Mapping[str, str]) -> tuple[str, int]:
    part = _label(labels, "leaderworkerset.sigs.k8s.io/group-index")
    size = count(spec["leaderWorkerTemplate"]["size"], 1)
    if spec["startupPolicy"].value != "LeaderReady":
        return part, size
    return part, 1 if _label(labels, "leaderworkerset.sigs.k8s.io/worker-index") == "0" else size - 1


def _label(labels: Mapping[str, str], key: str) -> str:
    if key not in labels:
        raise _only_on_pods(f"the label {key}")
    return labels[key]


def _only_on_pods(what: str) -> InputError:
    return InputError(
        f"its gang depends on {what}, which is known only when a pod is made: leave this workload as it is, "
        "with kai in controller.config.translate"
    )
