"""Two views of a node: the simulated GPU's ledger, which is the truth, and the agent's metrics."""

import time
from collections import Counter
from contextlib import suppress
from functools import partial
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from hack.cluster.waiting import wait_until
from tests.cluster.pods import MIB
from tests.splits import LIMIT_WITHIN, SETTLE_TIMEOUT_S, assert_settles, assert_split_settles, limit_faults


class Ledger:
    """What the namespace's running containers really use, under the names of `Namespace.container_ids`."""

    def __init__(self, agent, namespace):
        self.machine = agent.machine()
        self._container_ids = namespace.container_ids()

    def memory_mib(self, gpu=0):
        usage = Counter()
        for name, process in self._processes(self.machine.snapshot(gpu)):
            usage[name] += process.memory_bytes / MIB
        return dict(usage)

    def time_parts(self, window_s):
        """The part of its GPU's time that each container gets over the next `window_s`."""
        gpus = range(len(self.machine.uuids))
        firsts = [self.machine.snapshot(gpu) for gpu in gpus]
        time.sleep(window_s)
        lasts = [self.machine.snapshot(gpu) for gpu in gpus]
        parts = Counter()
        for first, last in zip(firsts, lasts, strict=True):
            earlier_ns = {process.pid: process.busy_ns for process in first.processes}
            for name, process in self._processes(last):
                parts[name] += (process.busy_ns - earlier_ns.get(process.pid, 0)) / (
                    last.now_ns - first.now_ns
                )
        return parts

    def assert_split(self, shares):
        """The containers, which have no limits, come to divide a busy GPU in this ratio."""
        assert_split_settles(self.time_parts, shares)

    def assert_limits(self, limits, within=LIMIT_WITHIN, window_s=3, settle_window_s=1.5):
        """Each container comes to get its limit. One whose limit is 1 gets the rest."""
        faults = partial(limit_faults, limits=limits, within=within)
        assert_settles(self.time_parts, faults, window_s, settle_window_s=settle_window_s)

    def _processes(self, snapshot):
        for process in snapshot.processes:
            if process.alive:
                cgroup = _cgroup_of(process.pid)
                yield from ((name, process) for name, id_ in self._container_ids.items() if id_ in cgroup)


def _cgroup_of(pid):
    with suppress(FileNotFoundError, ProcessLookupError):
        return Path(f"/proc/{pid}/cgroup").read_text()
    return ""


def samples(agent, namespace, metric):
    """The namespace's series of `fairslice_container_METRIC`, or of a metric that is named in full."""
    name = metric if metric.startswith("fairslice_") else f"fairslice_container_{metric}"
    return [
        sample
        for family in text_string_to_metric_families(agent.scrape())
        for sample in family.samples
        if sample.name == name and sample.labels["namespace"] == namespace.name
    ]


def metric(agent, namespace, name):
    """The metric's values, under the names of `Namespace.container_ids`."""
    values = Counter()
    for sample in samples(agent, namespace, name):
        values["{pod}/{container}".format(**sample.labels).removesuffix("/main")] += sample.value
    return dict(values)


def assert_metric_becomes(agent, namespace, name, expected):
    wanted = pytest.approx(expected)
    with suppress(TimeoutError):
        wait_until(name, lambda: metric(agent, namespace, name) == wanted, SETTLE_TIMEOUT_S)
    assert metric(agent, namespace, name) == wanted
