"""Traces of jobs, in the columns of Alibaba's 2023 GPU cluster trace, with pools if they are known."""

import dataclasses
import itertools
from collections.abc import Sequence
from pathlib import Path

from fairslice.core.errors import InputError
from fairslice.core.pool_specs.policy import PoolPolicy
from fairslice.core.pools.model import DEFAULT_POOL, NON_PREEMPTIBLE_PRIORITY
from fairslice.core.requests.request import suggest
from fairslice.files.tables import TableRow, read_table
from fairslice.sim.placement.trace import read_request
from fairslice.sim.pools.jobs import LOW_PRIORITY, MAX_GANG_SIZE, MAX_PODS, Job

_REQUIRED = ("creation_time", "deletion_time", "num_gpu", "gpu_milli")
_OPTIONAL = ("scheduled_time", "cpu_milli", "memory_mib", "gpu_spec", "qos", "pool", "priority", "pods")
_NON_PREEMPTIBLE_QOS = frozenset({"ls", "guaranteed"})
_LATEST_S = 1e11
_MOST_PRIORITY = 2**31 - 1


def read_jobs(path: Path, policy: PoolPolicy) -> tuple[list[Job], Sequence[str]]:
    """The jobs that ask for a GPU, timed from the first; with no column `pool`, also who got them."""
    known = sorted({DEFAULT_POOL, *policy.pools})
    takers = [
        name for name, pool in policy.pools.items() if pool.namespaces or pool.namespace_selector is not None
    ] or known
    dealer, dealt_to = itertools.cycle(takers), []
    jobs, pods = [], 0
    for row in read_table(path, _REQUIRED, _OPTIONAL, max_rows=MAX_PODS):
        if not (request := read_request(row)).gpus:
            continue
        if "pool" not in row.columns:
            pool, dealt_to = next(dealer), takers
        elif (pool := row.text("pool").lower() or DEFAULT_POOL) not in known:
            raise row.mistake("pool", f"the policy has no such pool; {suggest(pool, known[:200])}")
        size = row.integer("pods", 1, MAX_GANG_SIZE) if row.text("pods") else 1
        if (pods := pods + size) > MAX_PODS:
            raise InputError(f"{path}, line {row.line}: more than {MAX_PODS:,} pods: use a part of the file")
        jobs.append(Job(pool, _priority(row), request, size, *_times_s(row)))
    if not jobs:
        raise InputError(f"{path}: num_gpu is 0 on every line: give at least one job a GPU")
    first_s = min(job.submitted_s for job in jobs)
    return [dataclasses.replace(job, submitted_s=job.submitted_s - first_s) for job in jobs], dealt_to


def _priority(row: TableRow) -> int:
    if row.text("priority"):
        return row.integer("priority", 0, _MOST_PRIORITY)
    return NON_PREEMPTIBLE_PRIORITY if row.text("qos").casefold() in _NON_PREEMPTIBLE_QOS else LOW_PRIORITY


def _times_s(row: TableRow) -> tuple[float, float]:
    """When it was submitted, and how long it ran."""
    began = "scheduled_time" if row.text("scheduled_time") else "creation_time"
    work_s = row.number("deletion_time", 0, _LATEST_S) - row.number(began, 0, _LATEST_S)
    if work_s < 0:
        raise row.mistake("deletion_time", f"write a time in seconds that is not before {began}")
    return row.number("creation_time", 0, _LATEST_S), work_s
