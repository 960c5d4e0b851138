"""The agent's own CDI file. The runtime reads it at each start of a container, so it may follow the driver's
version and the GPUs' numbers, which an Allocate reply cannot."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fairslice.core.tenants.edits import ContainerEdits, Mount
from fairslice.node.state import store

KIND, CLAIM_KIND = "fairslice.io/gpu", "fairslice.io/claim"
HOOK = "merge-preload"  # in the state folder
FILE = Path("/var/run/cdi/fairslice.io-gpu.json")
# containerd 1.7 reads no later version, and one unknown field spoils the whole file.
_VERSION = "0.5.0"
_MARK = store.CONTAINER_FOLDER / store.CDI_FOLDER


def specification(driver: ContainerEdits, devices: Mapping[str, ContainerEdits], hook: Path) -> bytes:
    """`devices` is by UUID."""
    common, room = _edits(driver), ["nosuid", "nodev", "noexec", "size=4k"]
    common["mounts"].append(
        {"hostPath": "tmpfs", "containerPath": str(_MARK), "type": "tmpfs", "options": room}
    )
    document = {
        "cdiVersion": _VERSION,
        "kind": KIND,
        "containerEdits": common | {"hooks": _hooks(hook)},
        "devices": [{"name": uuid, "containerEdits": _edits(edits)} for uuid, edits in devices.items()],
    }
    return json.dumps(document, indent=1).encode()


def claim_specification(devices: Mapping[str, tuple[ContainerEdits, Path | None]]) -> bytes:
    """`devices` is by the whole CDI name, each with its hook if it has one."""
    entries = [
        {
            "name": name.partition("=")[2],
            "containerEdits": _edits(edits) | ({"hooks": _hooks(hook)} if hook else {}),
        }
        for name, (edits, hook) in devices.items()
    ]
    return json.dumps({"cdiVersion": _VERSION, "kind": CLAIM_KIND, "devices": entries}).encode()


def _hooks(hook: Path) -> list[dict[str, Any]]:
    return [{"hookName": "createContainer", "path": str(hook), "args": [hook.name]}]


def requirement(tenant_folder: Path) -> ContainerEdits:
    """Keeps a container from starting with no GPU, should CDI be turned off later. This mount's place can be
    made only in the tmpfs that the CDI file adds, since the tenant's folder is read-only."""
    return ContainerEdits(mounts=[Mount(tenant_folder / store.GUARD, _MARK / "must-be-on")])


def _edits(edits: ContainerEdits) -> dict[str, Any]:
    return {
        "env": [f"{name}={value}" for name, value in edits.environment.items()],
        "deviceNodes": [{"path": str(d.container_path), "hostPath": str(d.host_path)} for d in edits.devices],
        "mounts": list(map(_mount, edits.mounts)),
    }


def _mount(mount: Mount) -> dict[str, Any]:
    options = ["bind", "ro" if mount.read_only else "rw", "nosuid", "nodev"]
    return {"hostPath": str(mount.host_path), "containerPath": str(mount.container_path), "options": options}
