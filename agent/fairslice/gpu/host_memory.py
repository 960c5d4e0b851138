"""What Linux says of the memory that a GPU shares with it. Whatever cannot be read is None."""

import re
from pathlib import Path

ROOT = Path("/")

_LINE = re.compile(r"(\w+): +([0-9]+) kB")


def total_bytes() -> int | None:
    return _sizes("proc/meminfo").get("MemTotal")


def available_bytes() -> int | None:
    """What is free, or can be freed without swapping."""
    return _sizes("proc/meminfo").get("MemAvailable")


def held_on_node_bytes(numa_node: int) -> int | None:
    """What Linux keeps on a NUMA node and cannot drop.

    Not all that is in use: cached files give way, and NVIDIA's driver may keep the pages of a process that
    has ended, for the next one.
    """
    sizes = _sizes(f"sys/devices/system/node/node{numa_node}/meminfo")
    return sizes["AnonPages"] + sizes.get("Shmem", 0) if "AnonPages" in sizes else None


def _sizes(name: str) -> dict[str, int]:
    try:
        text = (ROOT / name).read_text(errors="replace")
    except OSError:
        return {}
    return {key: int(kib) * 1024 for key, kib in _LINE.findall(text)}
