"""Containers' cgroups. Runtimes and cgroup drivers lay them out in many ways, but each names a
container's own by its ID."""

import contextlib
import logging
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

log = logging.getLogger(__name__)

NO_LIMIT_BYTES = 2**64 - 1  # NVML's way to clear a cgroup's limit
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


class CgroupLimit(NamedTuple):
    """The memory to which the driver is to hold one container. That binds static programs too."""

    root: Path
    runtime_id: str
    quota_bytes: tuple[tuple[str, int], ...]  # by GPU


class CgroupLimits:
    def __init__(self, set_limit: Callable[[str, Path, int], None]) -> None:
        self._set_limit = set_limit
        # The runtime removes a cgroup as its container ends, and then only a descriptor can name it.
        self._folder_fds: dict[CgroupLimit, int | None] = {}

    def keep(self, wanted: frozenset[CgroupLimit]) -> None:
        """Sets these limits, and clears the others that it has set."""
        for limit in self._folder_fds.keys() - wanted:
            if (fd := self._folder_fds.pop(limit)) is not None:
                for gpu, _ in limit.quota_bytes:
                    self._set_limit(gpu, Path(f"/proc/self/fd/{fd}"), NO_LIMIT_BYTES)
                os.close(fd)
        for limit in wanted - self._folder_fds.keys():
            self._folder_fds[limit] = self._apply(limit)

    def _apply(self, limit: CgroupLimit) -> int | None:
        if folder := find_folder(limit.root, limit.runtime_id):
            with contextlib.suppress(FileNotFoundError):
                fd = os.open(folder, os.O_PATH)
                for gpu, quota_bytes in limit.quota_bytes:
                    self._set_limit(gpu, folder, quota_bytes)
                return fd
        log.info(
            "container %s has no cgroup under %s, so the driver gets no limit", limit.runtime_id, limit.root
        )
        return None
