"""The doctor's pods: what they are, and running one to its end. Both use the agent's image."""

import asyncio
import contextlib
import json
import time
from pathlib import PurePath

from fairslice.core.dra.devices import MEMORY, memory_text
from fairslice.core.explain.model import PodState
from fairslice.core.explain.waiting import sentence, why_waiting
from fairslice.core.requests.request import DRIVER, PREFIX, RESOURCE
from fairslice.core.units import slices_for
from fairslice.doctor.cluster import inside
from fairslice.doctor.cluster.installation import Installation
from fairslice.doctor.report import Finding, Verdict
from fairslice.kube.api import RESOURCE_API, Api, ApiError, Object, claims_path, pod_path
from fairslice.kube.queries import read_pod_state

POLL_S = 1.0
# For a place to be found, and for the whole task.
PLACING_S, LONGEST_S = 20, 180

_CONFINED = {
    "allowPrivilegeEscalation": False,
    "capabilities": {"drop": ["ALL"]},
    "readOnlyRootFilesystem": True,
    "seccompProfile": {"type": "RuntimeDefault"},
}
_STARTING = ("", "ContainerCreating", "PodInitializing")


def inspector_pod(installation: Installation, node: str) -> Object:
    """It is placed by name and has the default runtime, so that it runs where the agent cannot."""
    arguments = (
        installation.host_path("state"),
        str(PurePath(installation.host_path("pod-resources")).parent),
        "simulated" * installation.simulated,
    )
    container = _container(installation, "inspector", *arguments) | {
        # Under SELinux it needs the privilege that the agent does.
        "securityContext": installation.pod["containers"][0].get("securityContext", {}),
        "volumeMounts": [
            {
                "name": "host",
                "mountPath": str(inside.HOST_ROOT),
                "readOnly": True,
                "recursiveReadOnly": "IfPossible",
            },
            {"name": "config", "mountPath": str(inside.CONFIG_FOLDER), "readOnly": True},
        ],
    }
    config = {"name": installation.daemon_set["metadata"]["name"]}
    volumes = [{"name": "host", "hostPath": {"path": "/"}}, {"name": "config", "configMap": config}]
    return _pod(installation, "inspector", {}, nodeName=node, containers=[container], volumes=volumes)


def canary_pod(installation: Installation, node: str) -> Object:
    """It takes the way of any user's pod, and meets the restricted profile."""

    def restricted(task: str, **environment: str) -> Object:
        environment["NVIDIA_DRIVER_CAPABILITIES"] = "compute,utility"
        return _container(installation, task) | {
            "env": [{"name": name, "value": value} for name, value in environment.items()],
            "securityContext": {**_CONFINED, "runAsNonRoot": True, "runAsUser": 65532},
        }

    canary = restricted("canary")
    canary["resources"]["limits"][RESOURCE] = str(slices_for(inside.QUOTA_BYTES))
    term = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": [node]}]}
    return _pod(
        installation,
        "canary",
        {PREFIX + "time-limit": str(inside.TIME_LIMIT)},
        containers=[canary, restricted("bystander", NVIDIA_VISIBLE_DEVICES="all")],
        affinity={
            "nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term]}}
        },
        # Otherwise the webhook gives it one.
        runtimeClassName=installation.pod.get("runtimeClassName") if installation.mode == "node" else None,
    )


def _container(installation: Installation, task: str, *arguments: str) -> Object:
    agent = installation.pod["containers"][0]
    return {
        "name": task,
        "image": agent["image"],
        "imagePullPolicy": agent.get("imagePullPolicy"),
        "command": ["python3", "-m", inside.__name__, task, *arguments],
        "resources": {"requests": {"cpu": "10m", "memory": "64Mi"}, "limits": {"memory": "1Gi"}},
        "terminationMessagePolicy": "FallbackToLogsOnError",
    }


def _pod(installation: Installation, task: str, annotations: Object, **spec: object) -> Object:
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"generateName": f"fairslice-{task}-", "annotations": annotations},
        "spec": {
            "restartPolicy": "Never",
            "activeDeadlineSeconds": LONGEST_S,
            "terminationGracePeriodSeconds": 1,
            "automountServiceAccountToken": False,
            **{key: installation.pod.get(key) for key in ("tolerations", "imagePullSecrets")},
            **spec,
        },
    }


async def run_with_claim(api: Api, namespace: str, pod: Object) -> list[Finding]:
    """The first container asks by a ResourceClaim in place of its limit. It gets no GPU if CDI is off."""
    resources = pod["spec"]["containers"][0]["resources"]
    amounts = {MEMORY: memory_text(int(resources["limits"].pop(RESOURCE)))}
    request = {"name": "gpu", "exactly": {"deviceClassName": DRIVER, "capacity": {"requests": amounts}}}
    claim = {
        "apiVersion": RESOURCE_API.removeprefix("/apis/"),
        "kind": "ResourceClaim",
        "metadata": {"generateName": pod["metadata"]["generateName"]},
        "spec": {"devices": {"requests": [request]}},
    }
    try:
        name = (await api.create(claims_path(namespace), claim))["metadata"]["name"]
    except ApiError as error:
        fix = f"Mend that, or get the right to create a ResourceClaim in namespace {namespace}."
        return [Finding("canary", Verdict.FAIL, f"Its claim was refused: {error}.", fix=fix)]
    resources["claims"] = [{"name": "gpu"}]
    pod["spec"]["resourceClaims"] = [{"name": "gpu", "resourceClaimName": name}]
    try:
        return await run(api, namespace, pod)
    finally:
        with contextlib.suppress(ApiError):
            await api.delete(f"{claims_path(namespace)}/{name}")


async def run(api: Api, namespace: str, pod: Object) -> list[Finding]:
    tasks = [container["name"] for container in pod["spec"]["containers"]]
    try:
        item = await api.create(f"/api/v1/namespaces/{namespace}/pods", pod)
    except ApiError as error:
        fix = f"Mend that, or get the right to create this pod in namespace {namespace}."
        return [Finding(tasks[0], Verdict.FAIL, f"Its pod was refused: {error}.", fix=fix)]
    path, began_s = pod_path(namespace, item["metadata"]["name"]), time.monotonic()
    try:
        while not _is_over(state := read_pod_state(item, []), tasks, time.monotonic() - began_s):
            await asyncio.sleep(POLL_S)
            item = await api.get(path)
    finally:
        with contextlib.suppress(ApiError):
            await api.delete(path)
    if not state.node:
        cause = why_waiting(state)
        verdict = Verdict.FAIL if cause.name in ("WaitingForScheduler", "InvalidRequest") else Verdict.SKIP
        cure = "See the scheduler's and the controller's logs." if verdict is Verdict.FAIL else None
        return [Finding(tasks[0], verdict, f"Its pod got no place. {cause.summary}", fix=cure)]
    return [finding for task in tasks for finding in _findings(state, task)]


def _is_over(pod: PodState, tasks: list[str], age_s: float) -> bool:
    if pod.phase in ("Succeeded", "Failed") or age_s >= (LONGEST_S if pod.node else PLACING_S):
        return True
    states = [pod.containers[task] for task in tasks if task in pod.containers]
    return bool(states) and all(each.state == "terminated" or each.reason not in _STARTING for each in states)


def _findings(pod: PodState, task: str) -> list[Finding]:
    state = pod.containers.get(task)
    if state and state.exit_status == 0:
        with contextlib.suppress(ValueError, TypeError, KeyError):
            return [
                Finding(**each | {"verdict": Verdict(each["verdict"])}) for each in json.loads(state.message)
            ]
    said = state and (last_line(state.message) or state.reason)
    summary = sentence(f"It did not run to its end: {pod.message or said or 'it gave no reason'}")
    if task == "bystander":  # a runtime may refuse what it asks for, and the canary shows any other fault
        return [Finding(task, Verdict.NOTE, summary)]
    fix = "Mend the other findings first. The node's kubelet and runtime log the rest."
    return [Finding(task, Verdict.FAIL, summary, fix=fix)]


def last_line(text: str) -> str:
    return text.strip().rpartition("\n")[2]
