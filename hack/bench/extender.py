"""Measure filter plus prioritize over HTTP: python -m hack.bench.extender

The real controller follows a stand-in API server, whose cluster is about three quarters full. The baseline is
a server that only reads the same requests and sends the names back. With --queued there are Pools and so many
more pods that wait for their pools' maximums, and a pod comes or goes ten times a second, so that passes
never stop.
"""

import gc
import http.client
import itertools
import json
import random
import re
import resource
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path

import click
import numpy as np

from fairslice.core.allocation.plans import PLAN, Place, PodPlan
from fairslice.core.requests.request import POOL, RESOURCE, SCHEDULER
from fairslice.core.units import MIB
from fairslice.kube.api import GROUP_VERSION
from hack.bench.placement import table
from hack.cluster.waiting import wait_until
from hack.harness.api_server import ApiServer, Object

MOST_P99_MS, MOST_QUEUED_P99_MS = 20, 100
POOLS = 100
USUAL_NODES = 1213
GPU_COUNTS = (2, 2, 2, 4, 8, 8, 8, 8, 8, 1)  # 5.1 a node, as in Alibaba's trace
CARDS = {"T4": 59, "A10": 89, "V100": 127, "A100": 317}
SIZES = (4, 8, 16, 16, 29, 40, 59)
WAITING = 600

ECHO = """
import sys
from aiohttp import web
async def echo(request):
    return web.json_response({"NodeNames": (await request.json())["NodeNames"]})
app = web.Application(client_max_size=1 << 24)
app.add_routes([web.post("/{verb}", echo)])
web.run_app(app, host="127.0.0.1", port=int(sys.argv[1]), print=None, access_log=None)
"""


def pod(name: str, slices: int, annotations: dict[str, str], **spec: str) -> Object:
    amounts = {RESOURCE: str(slices), "cpu": "2", "memory": "8Gi"}
    container = {"name": "main", "resources": {"limits": amounts, "requests": amounts}}
    metadata = {"namespace": "default", "name": name, "uid": name, "annotations": annotations}
    return {"metadata": metadata, "spec": {"schedulerName": SCHEDULER, "containers": [container], **spec}}


def populate(api: ApiServer, names: list[str], rng: random.Random) -> list[Object]:
    """Returns the pods that wait."""
    for name in names:
        (model, size), count = rng.choice(list(CARDS.items())), rng.choice(GPU_COUNTS)
        room = {"cpu": str(16 * count), "memory": f"{64 * count}Gi", RESOURCE: str(count * size)}
        gpus = [
            {"uuid": f"{name}-{n}", "model": model, "slices": size, "busy": rng.random()}
            for n in range(count)
        ]
        report = {"reportedAt": datetime.now(UTC).isoformat(), "gpus": gpus}
        api.put("nodes", {"metadata": {"name": name}, "status": {"allocatable": room}})
        api.put("gpunodes", {"metadata": {"name": name}, "status": report})
        for gpu in (f"{name}-{n}" for n in range(count) if rng.random() < 0.9):
            slices = round(size * rng.choice((0.5, 0.7, 1, 1, 1)))
            plan = PodPlan(places=(Place(containers=("main",), gpus=(gpu,), slices=slices),))
            api.put("pods", pod(gpu, slices, {PLAN: plan.text()}, nodeName=name))
    shapes = [(rng.choice(SIZES), rng.choice((1,) * 8 + (2, 4))) for _ in range(WAITING)]
    return [
        api.put("pods", pod(f"waiting-{n}", size * gpus, {"fairslice.io/gpus": str(gpus)}))
        for n, (size, gpus) in enumerate(shapes)
    ]


def queued_pod(number: int) -> Object:
    item = pod(f"queued-{number}", SIZES[number % len(SIZES)], {})
    item["metadata"]["namespace"] = f"team-{number % POOLS}"
    item["spec"]["schedulingGates"] = [{"name": POOL}]
    return item


def add_queues(api: ApiServer, count: int) -> None:
    for name in (f"team-{number}" for number in range(POOLS)):
        spec = {"namespaces": [name], "maximum": 0}
        api.put(
            "pools", {"apiVersion": GROUP_VERSION, "kind": "Pool", "metadata": {"name": name}, "spec": spec}
        )
    for number in range(count):
        api.put("pods", queued_pod(number))


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


@contextmanager
def running(*arguments: str) -> Iterator[subprocess.Popen[bytes]]:
    with subprocess.Popen([sys.executable, *arguments], stderr=subprocess.DEVNULL) as process:
        try:
            yield process
        finally:
            process.kill()


@contextmanager
def repeating(action: Callable[[int], object], interval_s: float) -> Iterator[None]:
    done = threading.Event()

    def repeat() -> None:
        for number in itertools.count():
            if done.wait(interval_s):
                return
            action(number)

    (thread := threading.Thread(target=repeat)).start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def renew_lease(api: ApiServer) -> None:
    spec = {"holderIdentity": f"{socket.gethostname()}_bench", "renewTime": str(time.time())}
    api.put("leases", {"metadata": {"namespace": "fairslice", "name": SCHEDULER}, "spec": spec})


def come_or_go(api: ApiServer, number: int) -> None:
    item = queued_pod(-1 - number // 2)
    if number % 2:
        api.remove("pods", item["metadata"]["name"], item["metadata"]["namespace"])
    else:
        api.put("pods", item)


def pass_s(port: int) -> float:
    with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("GET", "/metrics")
        return float(
            re.findall(r"\nfairslice_controller_pass_seconds (.*)", connection.getresponse().read().decode())[
                0
            ]
        )


def schedule(connection: http.client.HTTPConnection, waiting: Object, names: list[str]) -> float | None:
    """The milliseconds of a pod's two calls, with their JSON; None if the server is not ready."""
    began_s = time.perf_counter()
    for verb in ("filter", "prioritize"):
        connection.request("POST", f"/{verb}", json.dumps({"Pod": waiting, "NodeNames": names}).encode())
        answer = json.loads(connection.getresponse().read())
        if "Error" in answer or (
            verb == "filter" and "yet to be queued" in str(list(answer.get("FailedNodes", {}).values())[:1])
        ):
            return None
        if verb == "filter":
            names = answer["NodeNames"]
    return 1000 * (time.perf_counter() - began_s)


def timed(port: int, waiting: list[Object], names: list[str], settling_s: float = 0) -> list[float]:
    """The median, the 99th percentile and the worst."""
    connection = http.client.HTTPConnection("127.0.0.1", port)

    def answers() -> float | None:
        connection.close()
        with suppress(OSError):
            return schedule(connection, waiting[0], names)
        return None

    wait_until("the server answers", answers, timeout_s=300)
    time.sleep(settling_s)
    connection.close()
    times_ms = [schedule(connection, each, names) or np.inf for each in waiting]
    return list(np.percentile(times_ms, [50, 99, 100]))


def measure(node_count: int, queued: int) -> list[float]:
    names, (port, echo_port, metrics_port) = (
        [f"gpu-node-{n:05}.example" for n in range(node_count)],
        [free_port() for _ in range(3)],
    )
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        api, passes_s = stack.enter_context(ApiServer(folder)), [0.0]
        gc.disable()  # or the stand-in's objects would make our own pauses the tail
        waiting = populate(api, names, random.Random(42))
        if queued:
            add_queues(api, queued)
        # No pod is bound here, so promises must not lapse.
        (folder / "config.yaml").write_text("{version: 1, pools: {promiseTimeoutSeconds: 3600}}")
        ports = {"metrics": metrics_port, "webhook": 0, "extender": port}
        options = [f"--{part}-address=127.0.0.1:{each}" for part, each in ports.items()]
        options += [f"--kubeconfig={api.kubeconfig}", f"--config={folder / 'config.yaml'}"]
        controller = stack.enter_context(running("-m", "fairslice", "controller", *options))
        stack.enter_context(running("-c", ECHO, str(echo_port)))
        stack.enter_context(repeating(lambda _: renew_lease(api), 2))
        baseline_ms = timed(echo_port, waiting, names)
        if queued:
            timed(port, waiting[:1], names, settling_s=15)  # for the first passes, which start the 600 pods
            stack.enter_context(repeating(lambda number: come_or_go(api, number), 0.1))
            time.sleep(5)
            stack.enter_context(repeating(lambda _: passes_s.append(pass_s(metrics_port)), 1))
            time.sleep(10)
        quiet_passes = len(passes_s)
        times_ms = timed(port, waiting, names)
        pages = int(Path(f"/proc/{controller.pid}/statm").read_text().split()[1])
        passes_ms = [
            1000 * np.median(each or [0]) for each in (passes_s[1:quiet_passes], passes_s[quiet_passes:])
        ]
        return [*times_ms, *baseline_ms[:2], *passes_ms, pages * resource.getpagesize() / MIB]


@click.command(help=__doc__)
@click.option("--nodes", "counts", type=click.IntRange(1), multiple=True, default=(USUAL_NODES, 10_000))
@click.option("--queued", type=click.IntRange(0), default=0)
def main(counts: tuple[int, ...], queued: int) -> None:
    figures = {count: measure(count, queued) for count in counts}
    headings = [
        "Nodes",
        "Median",
        "p99",
        "Worst",
        "Baseline median",
        "Baseline p99",
        "A pass",
        "A pass among the calls",
        "Controller, MiB",
    ]
    table(
        "Filter plus prioritize, in ms:",
        headings,
        ([f"{n:,}", *(f"{x:.1f}" for x in row)] for n, row in figures.items()),
    )
    for count, row in figures.items():
        if row[1] > (most_ms := MOST_P99_MS if count <= USUAL_NODES and not queued else MOST_QUEUED_P99_MS):
            sys.exit(f"MISSED: p99 is above {most_ms} ms")


if __name__ == "__main__":
    main()
