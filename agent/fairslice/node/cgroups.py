"""Containers' cgroups. Runtimes and cgroup drivers lay them out in many ways, but each names a
container's own by its ID."""

import os
import re
from pathlib import Path

_CONTAINER_ID = re.compile("[0-9a-f]{64}")


def of_process(pid: int | None) -> str:
    """Text that holds the ID of the process's container, if it has one."""
    try:
        return Path(f"/proc/{pid}/cgroup").read_text(errors="replace") if pid and pid > 0 else ""
    except OSError:
        return ""


def is_in_container(pid: int) -> bool:
    return bool(_CONTAINER_ID.search(of_process(pid)))


def find_folder(root: Path, runtime_id: str) -> Path | None:
    for parent, names, _ in os.walk(root):
        for name in names:
            if runtime_id in name and "conmon" not in name:  # CRI-O's monitor has a cgroup of its own
                # crun puts the processes one level down, and the driver limits only a leaf.
                leaf = Path(parent, name, "container")
                return leaf if leaf.is_dir() else leaf.parent
    return None
