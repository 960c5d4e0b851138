"""What the agent holds when only the resident pods are left: no more at the end than at the start."""

import os
import re
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from hack.soak.world import World

_TCP_LISTEN = "0A"
# gRPC's own pool takes another thread when work has piled up, as after a freeze, and is slow to give it back.
_GRPC_POOL = "agent: thread event_engine"


def census(world: World) -> Counter[str]:
    assert world.agent
    counts = Counter[str]()
    for name, pid in ({"agent": world.agent.pid} | world.children()).items():
        counts.update(f"{name}: {what}" for what in held_by(pid))
    for folder, folders, files in os.walk(world.state_dir):  # unlike rglob, it lets them go meanwhile
        if Path(folder).is_relative_to(world.state_dir / "tenants"):
            counts["files of tenants"] += len(folders + files)
        counts["drafts"] += sum(name.startswith(".") for name in files)
    for library in (world.state_dir / "lib").iterdir():
        with suppress(FileNotFoundError):
            is_unused = library.stat().st_nlink == 1 and library.read_bytes() != world.library.read_bytes()
            counts["libraries of other releases that no tenant uses"] += is_unused
    counts["slices not on offer"] = sum(not healthy for healthy in world.offered.values())
    counts["CDI files"] = len(list(world.cdi_dir.glob("*")))
    for report in world.api.objects("gpunodes"):
        counts["slices reserved"] = sum(gpu["reservedSlices"] for gpu in report["status"]["gpus"])
    samples = [
        sample
        for family in text_string_to_metric_families(world.get("/metrics") or "")
        for sample in family.samples
    ]
    counts["tenants"] = round(sum(each.value for each in samples if each.name == "fairslice_agent_tenants"))
    counts["series of pods that have gone"] = sum(
        each.labels["pod"] not in world.pods for each in samples if "pod" in each.labels
    )
    return counts


def baseline(world: World) -> Counter[str]:
    """The least of several counts: whatever was open for a moment in one would make room for a leak."""
    least = census(world)
    for _ in range(10):
        time.sleep(0.15)
        least &= census(world)
    return least


def leaked(before: Counter[str], after: Counter[str]) -> dict[str, int]:
    """gRPC's pool may have doubled. Nothing else may have grown."""
    return dict(after - before - Counter({_GRPC_POOL: before[_GRPC_POOL]}))


def held_by(pid: int) -> Iterator[str]:
    """Each thread and descriptor of a process, in words that are the same after it has restarted."""
    process = Path(f"/proc/{pid}")
    for thread in (process / "task").iterdir():
        with suppress(OSError):  # it has just ended
            yield f"thread {(thread / 'comm').read_text().strip()}"
    sockets = {f"socket:[{inode}]": name for inode, name in _sockets(process)}
    for descriptor in (process / "fd").iterdir():
        with suppress(OSError):
            target = str(descriptor.readlink())
            yield sockets.get(target) or re.sub(r":\[\d+\]$", "", target)


def _sockets(process: Path) -> Iterator[tuple[str, str]]:
    """The inode and the name of each socket in the process's network namespace."""
    tcp, unix = (
        [line.split() for line in (process / table).read_text(errors="replace").splitlines()[1:]]
        for table in ("net/tcp", "net/unix")
    )
    listeners = {row[1] for row in tcp if row[3] == _TCP_LISTEN}
    for row in tcp:
        if row[1] in listeners:
            yield row[9], "TCP listener" if row[3] == _TCP_LISTEN else "incoming TCP connection"
        else:
            yield row[9], "outgoing TCP connection"
    for row in unix:
        yield row[6], f"socket {Path(row[7]).name}" if row[7:] else "socket with no name"
