"""What 200 agents ask of the API server, in virtual time."""

import asyncio
import itertools
import random
import selectors
import time
from collections import Counter
from datetime import UTC, datetime
from types import SimpleNamespace

import pytest

from fairslice.core.devices.gpus import Gpu
from fairslice.core.reports.node_reports import GpuReport, NodeReport
from fairslice.kube.api import ApiError
from fairslice.kube.own_node import OwnNode
from fairslice.kube.pods import NodePods
from fairslice.node.reporting.reporter import report_node

pytestmark = pytest.mark.slow

AGENTS = 200
THROTTLED_S, COMPACTED_S, END_S = range(100, 130), 170, 240


class Clock(selectors.SelectSelector):
    """Where the event loop would sleep, it moves the time on."""

    now_s = 0.0

    def select(self, timeout=None):
        self.now_s += timeout
        return []


class Server:
    """In the place of `Api`, for one node."""

    def __init__(self, name, log):
        self._name, self._log, self._changes = name, log, asyncio.Queue()
        self.node = {"metadata": {"uid": name, "resourceVersion": "1"}}

    def _note(self, verb, path, query=None):
        self._log.append((time.monotonic(), self._name, verb, path, query))
        if int(time.monotonic()) in THROTTLED_S:
            raise ApiError(429, "too many requests", retry_after_s=5)

    async def pages(self, path, **query):
        self._note("list", path, query)
        yield {"items": [self.node] * path.endswith("nodes"), "metadata": {"resourceVersion": "1"}}

    async def patch(self, path, body):
        self._note("write", path)
        if path.startswith("/api/v1/nodes"):
            self.node = {"metadata": self.node["metadata"] | body["metadata"]}
            self._changes.put_nowait({"type": "MODIFIED", "object": self.node})

    async def watch(self, path, **query):
        self._note("watch", path, query)
        if path.endswith("nodes") and "labels" not in self.node["metadata"]:
            yield await self._changes.get()
        now_s = time.monotonic()
        cut_s = next(at_s for at_s in (THROTTLED_S.start, COMPACTED_S, 2 * END_S) if at_s > now_s)
        await asyncio.sleep(min(query["timeoutSeconds"], cut_s - now_s) + 1e-6)
        if time.monotonic() > cut_s == COMPACTED_S:
            raise ApiError(410, "too old resource version")


async def agent(name, log, restless):
    def report():
        gpu = GpuReport(uuid="GPU", model="T4", slices=64, busy=random.random() if restless else 0.5)
        return NodeReport(reported_at=datetime.now(UTC), gpus=(gpu,))

    api, settled = Server(name, log), asyncio.Event()
    settled.set()
    node, observer = OwnNode(api, name), SimpleNamespace(node=report, is_calm=lambda: not restless)
    inventory = SimpleNamespace(
        settled=settled, is_idle=False, cards={"GPU": Gpu("GPU", 0, 0, "T4", 1 << 34)}
    )
    await asyncio.gather(
        node.run(), NodePods(api, name).run(lambda: None), report_node(observer, inventory, node)
    )


@pytest.fixture(scope="module")
def requests():
    async def run():
        agents = asyncio.gather(*(agent(f"n{number}", log, restless=number % 2) for number in range(AGENTS)))
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(agents, END_S)

    log, clock = [], Clock()
    random.seed(1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(time, "monotonic", lambda: clock.now_s)
        with asyncio.Runner(loop_factory=lambda: asyncio.SelectorEventLoop(clock)) as runner:
            runner.run(run())
    return log


def test_each_agent_reads_only_its_own_node_and_lists_only_after_a_failure(requests):
    reads = [(name, query["fieldSelector"]) for _, name, _, _, query in requests if query]
    assert all(selector in (f"spec.nodeName={name}", f"metadata.name={name}") for name, selector in reads)
    listed_s = [at_s for at_s, _, verb, _, _ in requests if verb == "list"]
    assert sum(at_s < THROTTLED_S.start for at_s in listed_s) == 2 * AGENTS
    assert sum(at_s >= COMPACTED_S for at_s in listed_s) == 2 * AGENTS


def test_writes_are_bounded_however_use_varies_and_labels_are_set_once(requests):
    writes = Counter(
        (name, "gpunodes" in path) for at_s, name, verb, path, _ in requests if verb == "write" and at_s < 100
    )
    assert {writes[f"n{number}", False] for number in range(AGENTS)} == {1}
    assert {writes[f"n{number}", True] for number in range(0, AGENTS, 2)} <= {1, 2}
    assert {writes[f"n{number}", True] for number in range(1, AGENTS, 2)} <= set(range(6, 11))


def test_after_a_429_agents_wait_as_they_are_told_and_do_not_come_back_together(requests):
    tries_s = {f"n{number}": [] for number in range(AGENTS)}
    for at_s, name, _, path, _ in requests:
        if path == "/api/v1/pods" and THROTTLED_S.start <= at_s < COMPACTED_S:
            tries_s[name].append(at_s)
    for each in tries_s.values():
        refused = [(at_s, next_s) for at_s, next_s in itertools.pairwise(each) if int(at_s) in THROTTLED_S]
        assert refused and all(next_s - at_s >= 5 for at_s, next_s in refused)
    back = Counter(int(each[-1]) for each in tries_s.values())
    assert max(back.values()) < AGENTS / 4
