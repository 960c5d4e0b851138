"""Asks for a running container's resize, and waits for its node's answer."""

import asyncio
import json
import time

from fairslice.core.errors import InputError, quoted
from fairslice.core.reports.pod_reports import ContainerReport
from fairslice.core.requests.memory import RESIZE
from fairslice.core.requests.pods import Pod
from fairslice.core.requests.request import PREFIX, container_values, suggest
from fairslice.core.units import format_bytes
from fairslice.kube.api import STRATEGIC_MERGE, Api, pod_path
from fairslice.kube.pods import read_pod
from fairslice.kube.queries import look_up

POLL_S = 0.5
_CONTAINERS = PREFIX + "containers"


async def resize(
    api: Api, namespace: str, name: str, container: str | None, size_bytes: int, patience_s: float
) -> ContainerReport | None:
    """Returns its node's report once that has the outcome, or else the latest that knows of the request."""
    _, report = await look_up(api, namespace, name)
    item = await api.get(pod_path(namespace, name))
    pod = read_pod(item)
    reported = {each.name for each in report.containers} if report else set()
    names = [
        key
        for key, each in pod.containers.items()
        if (each.slice_count or key in reported) and each.kind != "init"
    ]
    container = _choose(pod, names, container)
    metadata = (
        {"resourceVersion": item["metadata"]["resourceVersion"]} if _CONTAINERS in pod.annotations else {}
    )
    metadata |= {
        "uid": pod.uid,
        "annotations": _annotation(pod, container, format_bytes(size_bytes), len(names) == 1),
    }
    await api.patch(pod_path(namespace, name), {"metadata": metadata}, STRATEGIC_MERGE)

    found, until_s = None, time.monotonic() + patience_s
    while time.monotonic() < until_s and not (found and found.memory and found.memory.resize != "waiting"):
        await asyncio.sleep(POLL_S)
        _, report = await look_up(api, namespace, name)
        for each in report.containers if report and report.pod_uid == pod.uid else ():
            if each.name == container and each.memory and each.memory.wanted_bytes == size_bytes:
                found = each
    return found


def _choose(pod: Pod, names: list[str], container: str | None) -> str:
    if pod.ended or not names:
        raise InputError(f"pod {pod.name} has {'ended' if pod.ended else 'no GPU from fairslice'}")
    if container is None and len(names) > 1:
        raise InputError(
            f"pod {pod.name} has several containers with GPUs: give -c with one of {', '.join(names)}"
        )
    if container is not None and container not in names:
        raise InputError(
            f"pod {pod.name} has no container {quoted(container)} with a GPU; {suggest(container, names)}"
        )
    return container or names[0]


def _annotation(pod: Pod, container: str, size: str, is_alone: bool) -> dict[str, str]:
    container_values(pod.annotations, container, pod.containers)  # its node would ignore them all
    entries = json.loads(pod.annotations.get(_CONTAINERS, "{}"))
    own = entries.get(container, {})
    if is_alone and not own.keys() & {RESIZE, PREFIX + RESIZE}:
        return {PREFIX + RESIZE: size}
    own.pop(PREFIX + RESIZE, None)
    return {_CONTAINERS: json.dumps(entries | {container: own | {RESIZE: size}})}
