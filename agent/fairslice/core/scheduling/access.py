"""Keeps each container of a GPU pod to the GPUs that it was given, and the interposer in it."""

from collections.abc import Mapping

from fairslice.core.devices.injection import BY_NVIDIAS_RUNTIME, NO_DEVICES, PRELOAD_PATH, VISIBLE_DEVICES
from fairslice.core.errors import InputError, quoted
from fairslice.core.requests.mutable_pod import NVIDIA_GPU, ContainerAccess, MutablePod
from fairslice.core.requests.request import RESOURCE, TICKET
from fairslice.core.units import parse_quantity

_OUR_FOLDER = "/.fairslice"


def restrict(draft: MutablePod, injections: Mapping[str, str]) -> None:
    """`injections` has the way in which each node gives GPUs. An agent that does not say has ""."""
    for name, limits in draft.limits.items():
        access = draft.access.get(name, ContainerAccess())
        if RESOURCE in limits or TICKET in limits:
            _check_mounts(draft, name, access, injections if RESOURCE in limits else None)
        # KAI and NVIDIA's plugin give their GPUs through the variable.
        if TICKET in limits or parse_quantity(limits.get(NVIDIA_GPU, 0)):
            continue
        value = _for_tenant(draft, name, access, injections) if RESOURCE in limits else NO_DEVICES
        if access.visible_devices not in (None, NO_DEVICES):
            given = "only its own GPUs" if RESOURCE in limits else "no GPU, as it asks for none"
            draft.warnings.append(f"{VISIBLE_DEVICES} of container {name} is dropped: it sees {given}")
        draft.access[name] = access._replace(visible_devices=value)
    if draft.has_user_namespace and (node := _a_node(injections, ("volume-mounts",))):
        raise InputError(
            f"hostUsers is false, but node {node} asks for GPUs by mounts of /dev/null, which a user "
            "namespace cannot map: remove hostUsers, or have an administrator set agent.config.injection "
            "to auto"
        )


def _for_tenant(
    draft: MutablePod, name: str, access: ContainerAccess, injections: Mapping[str, str]
) -> str | None:
    """The kubelet puts a pod's variables after a plugin's. Only the pod's `env` outranks its `envFrom`, but
    that would outrank the agent's list of GPUs too."""
    if not access.has_env_from or not injections:
        return None
    if node := _a_node(injections, (*BY_NVIDIAS_RUNTIME, "")):
        draft.warnings.append(
            f"the envFrom of container {name} must not set {VISIBLE_DEVICES}, by which node {node} gives GPUs"
        )
        return None
    return NO_DEVICES


def _check_mounts(
    draft: MutablePod, name: str, access: ContainerAccess, injections: Mapping[str, str] | None
) -> None:
    """With no `injections`, KAI gives the GPU."""
    for path in access.mount_paths:
        if path == _OUR_FOLDER or path.startswith(_OUR_FOLDER + "/"):
            raise InputError(f"container {name} mounts {quoted(path)}, where its limits go: use another path")
    if PRELOAD_PATH not in access.mount_paths:
        return
    start, spare = (
        f"container {name} mounts {PRELOAD_PATH}",
        "have its tracer use LD_PRELOAD or skip this pod",
    )
    if injections is None:
        raise InputError(f"{start}, which beneath KAI would be hidden by fairslice's own: {spare}")
    if node := next((node for node, way in injections.items() if way != "own-cdi"), None):
        raise InputError(
            f"{start}, which on node {node} would be hidden by fairslice's own: {spare}, or have an "
            "administrator turn on CDI there and set agent.config.injection to auto"
        )
    if not injections:
        draft.warnings.append(f"{start}, whose libraries will load only on a node that has CDI turned on")


def _a_node(injections: Mapping[str, str], ways: tuple[str, ...]) -> str | None:
    return next((node for node, way in injections.items() if way in ways), None)
